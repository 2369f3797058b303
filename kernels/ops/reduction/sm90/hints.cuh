// Cheaper forms of a store and of the cluster's barrier.
#pragma once

#include "kernels/backends/sm90/tma.cuh"

namespace kernelserve::reduction::clustered {

__device__ inline void StoreEvictFirst(void* global, const uint32_t (&words)[4]) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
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
