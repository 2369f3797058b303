// MXFP8 conversions on the GPU.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/core/kernel.h"
#include "kernels/ops/mxfp8/format.h"

namespace kernelserve::mxfp8 {

// Four elements, the first in the lowest byte, times `scale`.
__device__ inline gpu::Vector<float, 4> DecodeElements(uint32_t elements, float scale) {
  const auto decode = [](uint32_t pair) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(pair), __NV_E4M3));
  };
  const float2 low = decode(elements);
  const float2 high = decode(elements >> 16);
  return {{low.x * scale, low.y * scale, high.x * scale, high.y * scale}};
}

// Saturates, and gives kNaNElement for a NaN.
__device__ inline uint16_t EncodeElements(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

struct Dequantization {
  Layout layout;
  const void* elements;
  const void* scales;
  void* out;
  DType dtype;
  uint32_t* inexact = nullptr;  // If given, set to 1 when a value does not fit in bf16.
  int64_t max_blocks = 0;       // 0 for no limit.
};

Status LaunchDequantize(const Dequantization& task, Stream* stream);

}  // namespace kernelserve::mxfp8
