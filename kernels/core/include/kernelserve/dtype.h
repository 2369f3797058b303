// Element types.
#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <string_view>

#include "kernelserve/status.h"

namespace kernelserve {

// The numbers are those of the protocol's DType.
enum class DType : uint8_t {
  kF32 = 1,
  kF16 = 2,
  kBF16 = 3,
  kE4M3 = 4,
  kE8M0 = 5,
  kI32 = 6,
  kI64 = 7,
  kU8 = 8,
  kBool = 9,
};

inline constexpr std::array kAllDTypes = {DType::kF32,  DType::kF16,  DType::kBF16,
                                          DType::kE4M3, DType::kE8M0, DType::kI32,
                                          DType::kI64,  DType::kU8,   DType::kBool};

// Bytes per element.
constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kI64:
      return 8;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kF16:
    case DType::kBF16:
      return 2;
    default:
      return 1;
  }
}

// True for the types that floating operators compute on.
constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

// "f32", "bf16" and so on.
std::string_view DTypeName(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

// Takes our names and NumPy's, PyTorch's and safetensors', in any case: "bfloat16", "BF16",
// "torch.float16", "half".
Result<DType> ParseDType(std::string_view text);

}  // namespace kernelserve
