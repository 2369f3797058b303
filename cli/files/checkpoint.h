// Checkpoints that are split into several .safetensors files, as Hugging Face saves them.
#pragma once

#include <functional>
#include <string>

#include "cli/files/tensor_file.h"

namespace kernelserve::cli {

// Opens one file that holds tensors.
using OpenShard = std::function<Result<Readers>(const std::string& path)>;

// An index's "weight_map" gives each tensor's file, relative to the index's folder.
Result<Readers> OpenIndex(const std::string& path, std::string_view text, const OpenShard& open);

// The files that hold a folder's checkpoint: model.safetensors or its index if either is there,
// or else the folder's indexes, or else all of its .safetensors files.
Result<std::vector<std::string>> FindCheckpointFiles(const std::string& folder);

}  // namespace kernelserve::cli
