// MXFP8 conversions on the GPU.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/core/kernel.h"
#include "kernels/lib/mxfp8/decode.cuh"

namespace kernelserve::mxfp8 {

// Only scales outside [3,246] can take a value below bf16's last place, or above its largest.
__device__ inline bool FitsBf16(uint32_t elements, uint8_t scale) {
  if ((scale >= 3 && scale <= 246) || scale == kNaNScale) return true;
  for (const float value : DecodeElements(elements, ScaleValue(scale)).values) {
    if (isinf(value) || (!isnan(value) && (__float_as_uint(value) & 0xffff) != 0)) return false;
  }
  return true;
}

struct Dequantization {
  Layout layout;
  const void* elements;
  const void* scales;
  void* out;
  DType dtype;
  uint32_t* inexact = nullptr;  // If given, set to 1 when a value does not fit in bf16.
  int64_t max_blocks = 0;       // 0 for no limit.
  bool misfits_as_nan = false;  // Four values become NaN when one of them does not fit in bf16.
};

Status LaunchDequantize(const Dequantization& task, Stream* stream);

}  // namespace kernelserve::mxfp8
