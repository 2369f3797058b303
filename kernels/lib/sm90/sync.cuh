// Hopper's ways to order work: mbarriers, named barriers, clusters and proxy fences.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/mma/sm80_ptx.cuh"

namespace kernelserve::sm90 {

inline constexpr const char* kArch = "sm_90";  // For Kernel::arch.
inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kMaxSharedBytes = 227 << 10;

using sm80::SharedAddress;

// The block's dynamic shared memory, aligned for swizzled tiles. That alignment holds only while
// the kernel declares no static shared memory.
template <typename Storage>
__device__ inline Storage& DynamicShared() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

// Each goes through a shuffle, so that the compiler knows that all lanes hold the same value, and
// keeps what depends on it in the uniform registers that TMA and wgmma read.
__device__ inline int WarpUniform(int value) { return __shfl_sync(~0U, value, 0); }
__device__ inline int WarpIndex() { return __shfl_sync(~0U, threadIdx.x / kWarpSize, 0); }
__device__ inline int WarpgroupIndex() { return __shfl_sync(~0U, threadIdx.x / kWarpgroupSize, 0); }
__device__ inline int LaneIndex() { return threadIdx.x % kWarpSize; }

// True in one lane of a converged warp.
__device__ inline bool ElectOne() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// An mbarrier, which lives in shared memory. A phase ends when `arrivals` threads have arrived
// and all the bytes that they announced have landed.
class Barrier {
 public:
  // One thread initialises; then FenceBarrierInit and a block or cluster barrier.
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void ArriveExpecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives at this barrier's twin in another block of the cluster.
  __device__ void ArriveAt(uint32_t block_rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address()),
        "r"(block_rank)
        : "memory");
  }

  // Returns once the phase of this parity has ended. On a fresh barrier, parity 1 passes at once.
  __device__ void Wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra RETRY; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // The same question, without the wait.
  __device__ bool HasEnded(uint32_t parity) {
    uint32_t ended = 0;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
        "  selp.u32 %0, 1, 0, done; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  __device__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// A position in a ring of buffers. Producer and consumers each advance their own.
template <int kStages>
struct RingCursor {
  int stage = 0;
  uint32_t parity = 0;

  // The position after `steps` advances from the start.
  __device__ static RingCursor At(uint32_t steps) {
    return {static_cast<int>(steps % kStages), (steps / kStages) & 1};
  }

  __device__ void Advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// The barriers of a ring that TMA fills and consumers drain. A waiter must not get a whole lap
// ahead of a stage's previous use: parity cannot tell the two apart.
template <int kStages>
struct Ring {
  using Cursor = RingCursor<kStages>;

  Barrier full[kStages];
  Barrier empty[kStages];

  // `releases` arrivals free a stage.
  __device__ void Init(int releases) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].Init(1);
      empty[stage].Init(releases);
    }
  }

  // For the producer: waits until the stage is free, and returns the barrier to give to the
  // loads, which must add up to `bytes`.
  __device__ Barrier& Acquire(Cursor at, uint32_t bytes) {
    empty[at.stage].Wait(at.parity ^ 1);
    full[at.stage].ArriveExpecting(bytes);
    return full[at.stage];
  }

  __device__ void WaitFull(Cursor at) { full[at.stage].Wait(at.parity); }
  __device__ void Release(Cursor at) { empty[at.stage].Arrive(); }
};

__device__ inline void FenceBarrierInit() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Each thread that wrote shared memory calls this before the barrier after which TMA or wgmma
// reads it.
__device__ inline void FenceSharedForAsync() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Hardware barriers 1 to 15; __syncthreads owns 0. `threads` counts syncers and arrivers.
__device__ inline void NamedSync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void NamedArrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline uint32_t ClusterRank() {
  uint32_t rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline uint32_t ClusterIndex() {
  uint32_t index = 0;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// The same place in the shared memory of another block of the cluster.
__device__ inline uint32_t InBlock(uint32_t shared, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(shared) : "r"(rank));
  return shared;
}

// Two or four floats, from an address that InBlock gave.
template <int kCount>
__device__ inline void LoadInCluster(float (&to)[kCount], uint32_t address) {
  if constexpr (kCount == 2) {
    asm volatile("ld.shared::cluster.v2.f32 {%0,%1}, [%2];"
                 : "=f"(to[0]), "=f"(to[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

__device__ inline void ClusterSync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// Orders no memory but what FenceBarrierInit published, so it need not wait for earlier stores.
__device__ inline void ClusterSyncRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// ClusterSync for what a block wrote to its own shared memory. A full release makes a round trip to
// L2, behind the other blocks' stores.
__device__ inline void ClusterSyncShared() {
#if CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  ClusterSyncRelaxed();
#else
  ClusterSync();
#endif
}

// ClusterSyncRelaxed in two halves. A kernel that was launched without clusters syncs its block.
__device__ inline void ClusterArriveRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void ClusterWait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Move registers between warpgroups. The kernel needs __launch_bounds__(threads, 1).
template <int kRegisters>
__device__ inline void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

using gpu::PdlLaunchDependents;
using gpu::PdlWait;

}  // namespace kernelserve::sm90
