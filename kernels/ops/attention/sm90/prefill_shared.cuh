// The prefill kernel's shared memory.
#pragma once

#include "kernels/lib/sm90/sync.cuh"
#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/attention/sm90/prefill_tasks.cuh"

namespace kernelserve::attention::prefill {

// Tokens by channels, as one swizzled tile for each 64 channels.
template <int kTokens, int kChannels>
struct alignas(1024) TokenTile {
  static constexpr int kChunks = kChannels / kChunkColumns;
  static constexpr int kChunkBytes = kTokens * sm90::kRowBytes;

  uint8_t chunks[kChunks][kChunkBytes];

  __device__ uint32_t address() const { return sm90::SharedAddress(chunks); }

  // The step-th run of 16 channels, for an operand that starts in the first chunk.
  __device__ static sm90::KMajor KStep(sm90::KMajor first, int step) {
    constexpr int kChunkSteps = kChunkColumns / 16;
    return first.Offset(step / kChunkSteps * kChunkBytes).KStep(step % kChunkSteps);
  }
};

// A consumer holds a task until it has begun the next, and the scheduler runs ahead of both.
inline constexpr int kTaskSlots = 4;
using TaskCursor = sm90::RingCursor<kTaskSlots>;

template <Shape kShape>
struct Shared {
  using QueryTile = TokenTile<kGroupRows, kShape.head_dim>;
  using KeyTile = TokenTile<kShape.keys, kShape.head_dim>;
  using ValueTile = TokenTile<kShape.keys, kShape.value_dim>;

  QueryTile q[kShape.groups];
  KeyTile k[kShape.stages];
  ValueTile v[kShape.stages];
  Task tasks[kTaskSlots];

  sm90::Ring<1> q_rings[kShape.groups];
  sm90::Ring<kShape.stages> k_ring;
  sm90::Ring<kShape.stages> v_ring;
  sm90::Ring<kTaskSlots> task_ring;
  // Tells the scheduler that the loads of a task are nearly all issued.
  sm90::Barrier task_wanted;

  // Each warp that reads a buffer releases it once.
  __device__ void InitBarriers() {
    constexpr int kGroupWarps = sm90::kWarpgroupSize / sm90::kWarpSize;
    constexpr int kLoaderWarps = 2;
    for (sm90::Ring<1>& ring : q_rings) ring.Init(kGroupWarps);
    k_ring.Init(kShape.groups * kGroupWarps);
    v_ring.Init(kShape.groups * kGroupWarps);
    task_ring.Init(kShape.groups * kGroupWarps + kLoaderWarps);
    task_wanted.Init(1);
    sm90::FenceBarrierInit();
  }
};

// Tells the compiler what it cannot see: that all lanes agree.
__device__ inline int Uniform(int value) { return __shfl_sync(~0U, value, 0); }

// Through a shuffle, or the compiler reads a special register for each address in the loop.
template <typename Storage>
__device__ inline Storage& Pinned(Storage& shared) {
  const uint32_t address = __shfl_sync(~0U, sm90::SharedAddress(&shared), 0);
  return *static_cast<Storage*>(__cvta_shared_to_generic(address));
}

template <int kStages>
__device__ inline void ReleaseAsWarp(sm90::Ring<kStages>& ring, sm90::RingCursor<kStages> at) {
  if (sm90::ElectOne()) ring.Release(at);
}

}  // namespace kernelserve::attention::prefill
