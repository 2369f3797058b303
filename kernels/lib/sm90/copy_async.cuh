// Asynchronous copies of 16 bytes by each thread, for gathers that do not suit TMA's boxes.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::sm90 {

// Both addresses are multiples of 16. Only the first `bytes` are read, and zeros follow them.
__device__ inline void CopyAsync(uint32_t shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending groups of this thread's copies.
template <int kPending>
__device__ inline void WaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Keeps the barrier's phase from ending until this thread's copies so far have landed. It does not
// count as an arrival, and must come before the last of them.
__device__ inline void HoldForCopies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

}  // namespace kernelserve::sm90
