// NumPy's .npy format, versions 1 to 3.
#pragma once

#include <string>
#include <string_view>

#include "cli/files/to_tensor.h"

namespace kernelserve::cli {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
// NumPy itself reads no more than 10,000.
inline constexpr size_t kMaxNpyHeaderBytes = 64 << 10;

Result<Tensor> ParseNpy(const Bytes& file, Notes& notes);
// Whether the header at the start of a file describes a tensor.
Status CheckNpyHeader(std::string_view start);

// A .npy file is the header, then the tensor's bytes.
struct NpyImage {
  std::string header;
  Tensor data;
};

// NumPy has no bf16, which is widened to float32, and no 8-bit floats, whose codes become uint8.
Result<NpyImage> MakeNpy(const Tensor& tensor, Notes& notes);

}  // namespace kernelserve::cli
