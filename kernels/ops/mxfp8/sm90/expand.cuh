// The kernel that expands MXFP8 activations to bf16, before the GEMM.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/mxfp8/decode.cuh"
#include "kernels/lib/mxfp8/sm90/weights.h"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::sm90::matmul {

inline constexpr int kExpandThreads = 256;
inline constexpr int kExpandPiece = 8;  // Values that a thread moves at once.
inline constexpr int kPiecesPerThread = 4;

inline __host__ __device__ int64_t PiecesOf(const mxfp8::Layout& x) {
  return x.blocks() * (mxfp8::kBlock / kExpandPiece);
}

// Four elements as bf16. A value that does not fit becomes NaN.
__device__ inline uint2 Expanded(uint32_t elements, uint8_t scale) {
  auto [values] = mxfp8::DecodeElements(elements, mxfp8::ScaleValue(scale));
  if (scale < kLeastExactScale || scale > kGreatestExactScale) {
#pragma unroll
    for (float& value : values) {
      if (!isfinite(value) || __float_as_uint(value) << 16 != 0) value = NAN;
    }
  }
  return {gpu::Pack2<gpu::BFloat16>(values[0], values[1]),
          gpu::Pack2<gpu::BFloat16>(values[2], values[3])};
}

static __global__ void __launch_bounds__(kExpandThreads)
    ExpandKernel(const mxfp8::InputOperand x, uint4* out) {
  PdlLaunchDependents();
  const int64_t count = PiecesOf(x.layout);
  for (int64_t first = int64_t{blockIdx.x} * kExpandThreads * kPiecesPerThread + threadIdx.x;
       first < count; first += gpu::GridThreads() * kPiecesPerThread) {
    uint2 elements[kPiecesPerThread];
    uint8_t scales[kPiecesPerThread];
#pragma unroll
    for (int i = 0; i < kPiecesPerThread; ++i) {
      const int64_t piece = min(first + i * kExpandThreads, count - 1);
      elements[i] = static_cast<const uint2*>(x.values)[piece];
      scales[i] = static_cast<const uint8_t*>(
          x.scales)[x.layout.ScaleOfBlock(piece / (mxfp8::kBlock / kExpandPiece))];
    }
#pragma unroll
    for (int i = 0; i < kPiecesPerThread; ++i) {
      const uint2 low = Expanded(elements[i].x, scales[i]);
      const uint2 high = Expanded(elements[i].y, scales[i]);
      const int64_t piece = first + i * kExpandThreads;
      if (piece < count) out[piece] = {low.x, low.y, high.x, high.y};
    }
  }
}

}  // namespace kernelserve::sm90::matmul
