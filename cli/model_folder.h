// The folders of `serve --models`. docs/model-folders.md defines their format.
#pragma once

#include <string>
#include <vector>

#include "server/stored_model.h"

namespace kernelserve::cli {

// Each argument is a folder of models, or one model's own. None of the models is read yet.
Result<std::vector<StoredModel>> FindModels(const std::vector<std::string>& arguments);

}  // namespace kernelserve::cli
