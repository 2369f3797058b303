// What the GPU kernels of attention share, beyond sequence.h.
#pragma once

#include <cmath>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/ops/attention/check.h"

namespace kernelserve::attention {

// The score of a key that a query does not see.
inline constexpr float kHidden = -INFINITY;

// What to subtract from scores whose maximum is `max`: hiding every key must not make a NaN.
__device__ inline float SoftmaxShift(float max) { return max == kHidden ? 0 : max; }

// `score` under the mask's element for a key in the row at `mask_row`.
__device__ inline float ApplyMask(const Mask& mask, int64_t mask_row, int64_t key, float score) {
  const float element = gpu::LoadFloat(mask.data, mask.dtype, mask_row + key * mask.key_stride);
  if (mask.additive) return score + element;
  return element != 0 ? score : kHidden;
}

// A report crosses PCIe, so few threads check indices, and each reports once.
inline constexpr int64_t kMaxCheckThreads = 1 << 14;

// CheckIndices, shared among the threads of the grid's first blocks. All threads may call it.
__device__ inline void CheckIndicesOnGrid(const Params& p) {
  const int64_t threads = Clamp(gpu::GridThreads(), 1, kMaxCheckThreads);
  if (gpu::GlobalThread() >= threads) return;
  ErrorWord found;
  CheckIndices(p, {gpu::GlobalThread(), threads}, [&](Error code, int64_t position, int64_t value) {
    if (found.code == 0) found = {code, position, value};
  });
  if (found.code != 0) gpu::ReportError(p.error, found.code, found.position, found.value);
}

// The same as a launch of its own. It launches nothing for a problem without index inputs.
Status LaunchIndexCheck(const Params& p, Stream* stream);

}  // namespace kernelserve::attention
