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

// Reports what the block's first thread with a code other than 0 found. Every thread must call.
__device__ inline void ReportFromBlock(const ErrorWord& found, ErrorWord* error) {
  __shared__ unsigned reporter;
  if (threadIdx.x == 0) reporter = blockDim.x;
  if (__syncthreads_or(found.code != 0) == 0) return;
  if (found.code != 0) atomicMin(&reporter, static_cast<unsigned>(threadIdx.x));
  __syncthreads();
  // Reading is far cheaper than an atomic, where the word is in the host's memory.
  if (threadIdx.x != reporter || *static_cast<volatile uint32_t*>(&error->code) != 0) return;
  ReportError(error, found.code, found.position, found.value);
}

}  // namespace kernelserve::gpu
