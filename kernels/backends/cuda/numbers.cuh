// Narrow floating types, on CUDA's own conversions. Include gpu/elements.cuh instead.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace kernelserve::gpu {

using Half = __half;
using BFloat16 = __nv_bfloat16;

__device__ inline float ToFloat(float value) { return value; }
__device__ inline float ToFloat(Half value) { return __half2float(value); }
__device__ inline float ToFloat(BFloat16 value) { return __bfloat162float(value); }

template <typename T>
__device__ inline T FromFloat(float value) {
  if constexpr (std::is_same_v<T, Half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// Two 16-bit values in one register, `low` first in memory.
template <typename T>
__device__ inline uint32_t Pack2(float low, float high) {
  if constexpr (std::is_same_v<T, Half>) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  }
}

template <typename T>
__device__ inline float2 Unpack2(uint32_t pair) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half22float2(*reinterpret_cast<const __half2*>(&pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
}

// Two E4M3 values, `low` first in memory. Saturates, and gives 0x7f for a NaN.
__device__ inline uint16_t PackE4M3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ inline float2 UnpackE4M3(uint16_t pair) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
}

}  // namespace kernelserve::gpu
