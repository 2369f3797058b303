// For kernels whose dtype is known at compile time. Choosing the dtype and testing each pack at run
// time costs more instructions than 16-bit values can afford at full bandwidth.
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

// Where a line does not start on 16 bytes, a thread's elements lie this far apart instead, so that
// a warp's accesses still coalesce.
inline constexpr int kCombStep = 32;

// A pack of such elements, of which the first `count` exist.
template <typename T>
__device__ inline Pack LoadComb(const T* first, int count) {
  T elements[kPack] = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < count) elements[i] = first[i * kCombStep];
  }
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack.values[i] = gpu::ToFloat(elements[i]);
  return pack;
}

// Publishes a sum or a maximum.
__device__ inline void StoreReduced(const Job& job, int64_t group, float center) {
  gpu::StoreFloat(job.reduced.data, job.reduced.dtype, group, center / Divisor(job));
}

}  // namespace kernelserve::reduction
