// The .safetensors format: the length of a JSON header, the header, then the tensors' bytes.
#pragma once

#include <map>
#include <string>

#include "formats/stored_array.h"

namespace kernelserve::formats {

// By name. An error stands for an array whose dtype or shape no tensor can have.
using StoredArrays = std::map<std::string, Result<StoredArray>>;

// Reads only the header.
Result<StoredArrays> ParseSafetensors(const Bytes& file);

}  // namespace kernelserve::formats
