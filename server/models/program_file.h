// A model's program.json. docs/model-folders.md defines it, and every release reads all that an
// earlier one wrote.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/engine/plan/request.h"

namespace kernelserve::models {

struct ProgramFile {
  struct Weight {
    std::string name;
    TensorSpec spec;
    std::optional<uint32_t> crc32 = std::nullopt;
  };

  // It has no payloads yet: its InlineInputs give indexes into `weights`.
  engine::ProgramRequest program;
  std::string weights_file;  // A name in the same folder.
  std::vector<Weight> weights;
};

Result<ProgramFile> ParseProgramFile(std::string_view text);

}  // namespace kernelserve::models
