// Finds and reads model folders. docs/model-folders.md defines their format.
#pragma once

#include <absl/functional/function_ref.h>

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "server/engine/plan/request.h"

namespace kernelserve::models {

// Takes a sentence that the user should see, about something that is no error.
using Remark = absl::FunctionRef<void(const std::string&)>;

struct ModelFolder {
  std::string name;
  std::filesystem::path path;

  std::string program_file() const;
};

// Each root is a folder of models, or one model's own. None of the models is read yet. `warn` hears
// of the folders that hold none.
Result<std::vector<ModelFolder>> FindModels(std::span<const std::string> roots, Remark warn);

// Its weights are the program's payloads. Errors name their file.
Result<engine::ProgramRequest> ReadModel(const ModelFolder& model);

}  // namespace kernelserve::models
