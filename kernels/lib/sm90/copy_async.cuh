// Asynchronous copies of 16 bytes by each thread, for gathers that do not suit TMA's boxes.
#pragma once

#include "kernels/lib/mma/sm80_ptx.cuh"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::sm90 {

using sm80::CommitCopies;
using sm80::CopyAsync;
using sm80::WaitCopies;

// Keeps the barrier's phase from ending until this thread's copies so far have landed. It does not
// count as an arrival, and must come before the last of them.
__device__ inline void HoldForCopies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

}  // namespace kernelserve::sm90
