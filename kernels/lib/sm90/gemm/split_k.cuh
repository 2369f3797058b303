// Split-K: the GEMM writes f32 partial sums, and a second kernel adds them up.
#pragma once

#include "kernels/lib/sm90/gemm/tiling.h"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::sm90::gemm {

inline constexpr int kReduceRun = 4;  // Outputs per thread.

inline gpu::Grid SplitKGrid(const ProblemShape& shape) {
  constexpr int kBlockThreads = 128;
  return {.blocks = CeilDiv(shape.outputs(), kBlockThreads * kReduceRun),
          .threads = kBlockThreads,
          .pdl = true};
}

// The body of a kernel on SplitKGrid. It calls store(index, sum) for each output. `partials` is
// [splits,outputs], and is added in order, so the result is repeatable.
template <typename Store>
__device__ __forceinline__ void ReduceSplits(const float* partials, int splits, int outputs,
                                             const Store& store) {
  const int first = blockIdx.x * blockDim.x * kReduceRun + threadIdx.x;
  float sums[kReduceRun] = {};
  PdlWait();
#pragma unroll 4
  for (int split = 0; split < splits; ++split, partials += outputs) {
#pragma unroll
    for (int i = 0; i < kReduceRun; ++i) {
      const int index = first + i * blockDim.x;
      sums[i] += index < outputs ? partials[index] : 0;
    }
  }
  // Each turn takes the first sum and shifts the others down, so `store` is compiled only once.
#pragma unroll 1
  for (int i = 0, index = first; i < kReduceRun && index < outputs; ++i, index += blockDim.x) {
    const float sum = sums[0];
#pragma unroll
    for (int j = 1; j < kReduceRun; ++j) sums[j - 1] = sums[j];
    store(index, sum);
  }
}

}  // namespace kernelserve::sm90::gemm
