// Whole packs of a dtype that is known at compile time. Choosing the dtype and testing each pack
// at run time costs more instructions than 16-bit values can afford at full bandwidth.
#pragma once

#include "kernels/ops/reduction/team.cuh"

namespace kernelserve::reduction {

// The kHeld packs from `first` on, `step` elements apart, of which the first `count` exist.
template <typename T, typename Step>
__device__ inline void LoadHeld(const T* first, Step step, int count, bool last_use,
                                Pack (&held)[kHeld]) {
  gpu::PackBits bits[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (i < count) bits[i] = gpu::FetchWholePack(first + i * step, gpu::kDTypeOf<T>, 0, last_use);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = gpu::DecodePack(bits[i], gpu::kDTypeOf<T>);
}

// Publishes a sum or a maximum.
__device__ inline void StoreReduced(const Job& job, int64_t group, float center) {
  gpu::StoreFloat(job.reduced.data, job.reduced.dtype, group, center / Divisor(job));
}

}  // namespace kernelserve::reduction
