// Things that all lanes of a warp agree on, or do once between them.
#pragma once

#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::attention::fmha {

using sm90::WarpUniform;

// Through a shuffle, or the compiler reads a special register for each address in the loop.
template <typename Storage>
__device__ inline Storage& WithUniformAddress(Storage& shared) {
  const uint32_t address = __shfl_sync(~0U, sm90::SharedAddress(&shared), 0);
  return *static_cast<Storage*>(__cvta_shared_to_generic(address));
}

template <int kStages>
__device__ inline void ReleaseAsWarp(sm90::Ring<kStages>& ring, sm90::RingCursor<kStages> at) {
  if (sm90::ElectOne()) ring.Release(at);
}

}  // namespace kernelserve::attention::fmha
