#pragma once

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/id_range.h"

namespace kernelserve::gpu {

// Reports a bad id, from the grid's first threads. Code that uses the ids must still guard them.
__device__ inline void CheckIdsOnGrid(const IdRange& range, const void* ids, ErrorWord* error) {
  const int64_t threads =
      GridThreads() < IdRange::kMaxThreads ? GridThreads() : IdRange::kMaxThreads;
  if (GlobalThread() >= threads) return;
  const ErrorWord bad = range.FindBad(ids, GlobalThread(), threads);
  if (bad.code != 0) ReportError(error, bad.code, bad.position, bad.value);
}

// A striding grid with few enough blocks that each of them may report.
inline Grid ReportingGrid(int64_t items, int threads) {
  return {.blocks = std::min(CeilDiv(items, threads), IdRange::kMaxThreads), .threads = threads};
}

// Reports what the block's first thread with a code other than 0 found. Every thread must call.
__device__ inline void ReportFromBlock(const ErrorWord& found, ErrorWord* error) {
  __shared__ unsigned reporter;
  if (threadIdx.x == 0) reporter = blockDim.x;
  if (__syncthreads_or(found.code != 0) == 0) return;
  if (found.code != 0) atomicMin(&reporter, static_cast<unsigned>(threadIdx.x));
  __syncthreads();
  if (threadIdx.x == reporter) ReportError(error, found.code, found.position, found.value);
}

}  // namespace kernelserve::gpu
