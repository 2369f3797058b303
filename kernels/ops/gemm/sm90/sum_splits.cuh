// The second kernel of a product that was split along k.
#pragma once

#include <cstdint>

#include "kernels/backends/sm90/sync.cuh"
#include "kernels/ops/gemm/epilogue.cuh"

namespace kernelserve::sm90::matmul {

// `partials` is [splits,batch,m,n]. They are added in order, so the result is repeatable.
static __global__ void SumSplitsKernel(const gemm::Params params, const gemm::Pointers pointers,
                                       const float* partials, int splits) {
  const int64_t elements = params.batch * params.m * params.n;
  for (int64_t index = gpu::GlobalThread(); index < elements; index += gpu::GridThreads()) {
    const int64_t line = index / params.n;
    const int64_t batch = line / params.m;
    WaitForEarlierKernel();
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < splits; ++split) sum += partials[split * elements + index];
    const float value = gemm::Finish(params, pointers, gemm::OffsetsOf(params, pointers, batch),
                                     line - batch * params.m, index - line * params.n, sum);
    gpu::StoreFloat(pointers.out, params.out_dtype, index, value);
  }
}

inline Status LaunchSumSplits(const gemm::Params& params, const float* partials, int splits,
                              const LaunchArgs& args) {
  gpu::Grid grid = gpu::StridingGrid(params.batch * params.m * params.n);
  grid.early_start = true;
  return gpu::Launch(SumSplitsKernel, grid, args.stream, params, gemm::PointersOf(args), partials,
                     splits);
}

}  // namespace kernelserve::sm90::matmul
