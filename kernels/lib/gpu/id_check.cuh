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

}  // namespace kernelserve::gpu
