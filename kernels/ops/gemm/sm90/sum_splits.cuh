// The second kernel of a product that was split along k.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/sync.cuh"
#include "kernels/ops/gemm/epilogue.cuh"
#include "kernels/ops/gemm/sm90/tiling.h"

namespace kernelserve::sm90::matmul {

// Few enough that the kernel can divide in 32 bits.
inline constexpr int64_t kMaxSplitOutputs = int64_t{1} << 30;
inline constexpr int kSumRun = 4;  // Outputs per thread.

// Declines a grid that the product or this kernel cannot run.
inline Status CheckGrid(const gemm::Params& params, const TileGrid& grid) {
  if (grid.clusters == 0) return Decline("the device cannot run a cluster of this size");
  if (grid.items > kMaxExtent) return Decline("it needs at most ", kMaxExtent, " tiles");
  if (grid.splits > 1 && params.batch * params.m * params.n > kMaxSplitOutputs) {
    return Decline("splitting K needs at most ", kMaxSplitOutputs, " outputs");
  }
  return {};
}

// `partials` is [splits,batch,m,n]. They are added in order, so the result is repeatable.
static __global__ void SumSplitsKernel(const gemm::Params params, const gemm::Pointers pointers,
                                       const float* partials, int splits, bool has_epilogue) {
  const int elements = params.batch * params.m * params.n;
  const int first = blockIdx.x * blockDim.x * kSumRun + threadIdx.x;
  float sums[kSumRun] = {};
  PdlWait();
#pragma unroll 4
  for (int split = 0; split < splits; ++split, partials += elements) {
#pragma unroll
    for (int i = 0; i < kSumRun; ++i) {
      const int index = first + i * blockDim.x;
      sums[i] += index < elements ? partials[index] : 0;
    }
  }
#pragma unroll 1
  for (int i = 0, index = first; i < kSumRun && index < elements; ++i, index += blockDim.x) {
    float value = sums[0];
#pragma unroll
    for (int j = 1; j < kSumRun; ++j) sums[j - 1] = sums[j];
    if (has_epilogue) {
      const int line = index / static_cast<int>(params.n);
      const int batch = line / static_cast<int>(params.m);
      value = gemm::Finish(params, pointers, gemm::OffsetsOf(params, pointers, batch),
                           line - batch * params.m, index - line * params.n, value);
    }
    gpu::StoreFloat(pointers.out, params.out_dtype, index, value);
  }
}

inline Status LaunchSumSplits(const gemm::Params& params, const float* partials, int splits,
                              bool has_epilogue, const LaunchArgs& args) {
  constexpr int kThreads = 128;
  const gpu::Grid grid = {.blocks = CeilDiv(params.batch * params.m * params.n, kThreads * kSumRun),
                          .threads = kThreads,
                          .pdl = true};
  return gpu::Launch(SumSplitsKernel, grid, args.stream, params, gemm::PointersOf(args), partials,
                     splits, has_epilogue);
}

}  // namespace kernelserve::sm90::matmul
