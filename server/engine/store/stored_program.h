// A program, as far as the store needs to know it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernelserve/tensor.h"

namespace kernelserve::engine {

struct ProgramInfo {
  struct Input {
    std::string name;
    bool in_place = false;  // A step changes it, so each call must bind it to a resident tensor.
    std::optional<TensorSpec> declared = std::nullopt;  // From ProgramRequest::declared.
  };

  std::string handle;         // Or a model's name.
  std::vector<Input> inputs;  // In the order of their first use.
  std::vector<std::string> outputs;
  int64_t steps = 0;
};

}  // namespace kernelserve::engine
