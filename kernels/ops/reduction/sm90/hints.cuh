// The instructions behind Overlap.
#pragma once

#include "kernels/backends/sm90/tma.cuh"

namespace kernelserve::reduction::clustered {

__device__ inline void PrefetchToL2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// sm90::ClusterSync for what a block wrote to its own shared memory. A full release makes a round
// trip to L2, behind the other blocks' stores.
__device__ inline void ClusterSyncShared() {
#if CUDA_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  sm90::ClusterSyncRelaxed();
#else
  sm90::ClusterSync();
#endif
}

}  // namespace kernelserve::reduction::clustered
