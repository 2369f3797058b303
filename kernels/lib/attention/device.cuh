// What the GPU kernels of attention share, beyond sequence.h.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/attention/check.h"

namespace kernelserve::attention {

// `score` under the mask's element for a key in the row at `mask_row`.
__device__ inline float ApplyMask(const Mask& mask, int64_t mask_row, int64_t key, float score) {
  const float element = gpu::LoadFloat(mask.data, mask.dtype, mask_row + key * mask.key_stride);
  if (mask.additive) return score + element;
  return element != 0 ? score : kHidden;
}

// A report crosses PCIe, so few threads check indices, and each reports once.
inline constexpr int64_t kMaxCheckThreads = 1 << 14;

// What a call with index inputs needs beside its main kernel: it checks those inputs, and fills the
// results' padding. Every thread that has a share calls it.
__device__ inline void CheckAndPad(const Params& p, const Results& results,
                                   Share share = {gpu::GlobalThread(), gpu::GridThreads()}) {
  FillPadding(p, results, share);
  const int64_t threads = Clamp(share.step, 1, kMaxCheckThreads);
  if (share.first >= threads) return;
  ErrorWord found;
  CheckIndices(p, {share.first, threads}, found);
  if (found.code != 0) gpu::ReportError(p.error, found.code, found.position, found.value);
}

// How many threads CheckAndPad can use. The host does not know how much padding there is, so this
// allows for all of it, up to a grid that fills memory at about its full rate.
inline int64_t CheckAndPadThreads(const Params& p) {
  constexpr int64_t kThreadElements = 256;
  const int64_t indices = p.batch * std::max<int64_t>(p.max_pages, 1) + p.kv_batch + 1;
  const int64_t rows = std::max(p.packed_q() ? p.q_tokens * p.q_heads : 0,
                                p.packed_k() ? p.kv_tokens * p.kv_heads : 0);
  const int64_t filling = rows / kThreadElements * std::max(p.head_dim, p.value_dim);
  return std::max(std::min(indices, kMaxCheckThreads), std::min(filling, 2 * kMaxCheckThreads));
}

// CheckAndPad as a launch of its own. It launches nothing for a problem without index inputs.
Status LaunchCheckAndPad(const Params& p, const Results& results, Stream* stream);

struct VariantParams;

// Reports a bad count of targets. It follows CheckAndPad, so that a bad offset is reported before
// the counts that it makes wrong.
Status LaunchTargetCheck(const VariantParams& p, Stream* stream);

}  // namespace kernelserve::attention
