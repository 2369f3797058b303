// The formats that hold several named tensors.
#pragma once

#include <string>
#include <vector>

#include "cli/files/tensor_file.h"

namespace kernelserve::cli {

Result<Readers> OpenNpz(const Bytes& file);
Status WriteNpz(const std::string& path, const NamedTensors& tensors, Notes& notes);

Result<Readers> OpenSafetensors(const Bytes& file);

// A .safetensors file is the header, then each tensor's bytes in this order.
struct SafetensorsImage {
  std::string header;
  std::vector<Tensor> data;
};

SafetensorsImage MakeSafetensors(const NamedTensors& tensors);

}  // namespace kernelserve::cli
