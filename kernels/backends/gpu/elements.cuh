// Element types in device code, chosen at compile time or at run time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/core/index.h"
#include "kernelserve/dtype.h"

// Half, BFloat16, ToFloat, FromFloat, Pack2, Unpack2, PackE4M3 and UnpackE4M3.
#if defined(KS_EMULATOR) || defined(__HIP__)
#include "kernels/backends/gpu/plain_numbers.cuh"
#else
#include "kernels/backends/cuda/numbers.cuh"
#endif

namespace kernelserve::gpu {

template <typename T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>  ? DType::kF32
                                  : std::is_same_v<T, Half> ? DType::kF16
                                                            : DType::kBF16;

// N elements that move as one aligned load or store.
template <typename T, int N = 16 / sizeof(T)>
struct alignas(sizeof(T) * N) Vector {
  static constexpr int kSize = N;
  T values[N];
};

// For inputs off the hot path (masks, biases), where a branch is cheaper than a template. Takes
// the floating, index and mask dtypes.
__device__ inline float LoadFloat(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kF32:
      return static_cast<const float*>(data)[index];
    case DType::kF16:
      return ToFloat(static_cast<const Half*>(data)[index]);
    case DType::kBF16:
      return ToFloat(static_cast<const BFloat16*>(data)[index]);
    case DType::kI32:
      return static_cast<float>(static_cast<const int32_t*>(data)[index]);
    case DType::kI64:
      return static_cast<float>(static_cast<const int64_t*>(data)[index]);
    case DType::kBool:
      return static_cast<const uint8_t*>(data)[index] != 0 ? 1.0F : 0.0F;
    default:
      return static_cast<const uint8_t*>(data)[index];
  }
}

// `dtype` is f32, f16 or bf16.
__device__ inline void StoreFloat(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::kF32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == DType::kF16) {
    static_cast<Half*>(data)[index] = FromFloat<Half>(value);
  } else {
    static_cast<BFloat16*>(data)[index] = FromFloat<BFloat16>(value);
  }
}

using kernelserve::LoadIndex;

// Calls body.operator()<T>() with the type of a floating dtype:
//   DispatchFloat(dtype, [&]<typename T>() { return Launch(Kernel<T>, ...); })
template <typename Body>
auto DispatchFloat(DType dtype, Body&& body) {
  if (dtype == DType::kF32) return body.template operator()<float>();
  if (dtype == DType::kF16) return body.template operator()<Half>();
  return body.template operator()<BFloat16>();
}

// The same for f16 and bf16 alone.
template <typename Body>
auto Dispatch16Bit(DType dtype, Body&& body) {
  if (dtype == DType::kF16) return body.template operator()<Half>();
  return body.template operator()<BFloat16>();
}

}  // namespace kernelserve::gpu
