// The shared memory of a block, and the queues between its scheduler, loader and consumers.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/sync.cuh"
#include "kernels/lib/sm90/tile.cuh"
#include "kernels/ops/gemm/sm90/work.h"

namespace kernelserve::sm90::matmul {

inline constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
inline constexpr int kLoaderWarps = 2;  // One for each operand.
inline constexpr int kSquare = 64;      // The side of a square swizzled tile.
inline constexpr int kSquareBytes = kSquare * kRowBytes;
// A deep stage has several panels of the right operand, each of one k-block and this far apart.
inline constexpr int kPanelBytes = kSquareBytes;
inline constexpr int kRingBytes = 210 << 10;
inline constexpr int kMaxStages = 16;
inline constexpr int kMaxLookahead = 4;

// How the ring is cut up. A stage is one k-block of the left operand, then one of the right.
// Narrower tiles get more stages.
struct StageLayout {
  int left_bytes;
  int bytes;
  int count;

  static StageLayout For(int left_rows, int right_rows) {
    const int left_bytes = RoundUp(left_rows, 8) * kRowBytes;
    const int bytes = left_bytes + RoundUp(right_rows, 8) * kRowBytes;
    return {left_bytes, bytes, std::min(kRingBytes / bytes, kMaxStages)};
  }
};

// Tells the compiler that all lanes hold the same value, which moves what depends on it to the
// uniform registers that TMA and wgmma read.
__device__ inline int Uniform(int value) { return __shfl_sync(~0U, value, 0); }

struct StageCursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void Advance(const StageLayout& layout) {
    if (++stage == layout.count) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// Hands tiles from the scheduler to each loader and consumer warp.
template <int kDepth>
struct TileQueue {
  using Cursor = RingCursor<kDepth>;

  Ring<kDepth> ring;
  Tile tiles[kDepth];

  __device__ void Init() { ring.Init(kLoaderWarps + kConsumerWarps); }

  __device__ void WaitForRoom(Cursor at) { ring.empty[at.stage].Wait(at.parity ^ 1); }

  __device__ void Push(Cursor& at, const Tile& tile) {
    tiles[at.stage] = tile;
    ring.full[at.stage].Arrive();
    at.Advance();
  }

  // Called by a whole warp.
  __device__ Tile Pop(Cursor& at) {
    ring.WaitFull(at);
    const Tile tile = tiles[at.stage];
    __syncwarp();
    if (LaneIndex() == 0) ring.Release(at);
    at.Advance();
    return tile;
  }
};

// An MMA may read rows that were not loaded, even past the ring's end. They only reach sums that
// are never stored.
template <typename Scheduler>
struct SharedStorage {
  uint8_t ring[kRingBytes];
  uint8_t staging[kConsumers][kSquareBytes];
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
  TileQueue<Scheduler::kLookahead> queue;
  typename Scheduler::Shared scheduler;

  // Called by one thread of each consumer warp: barriers are set up one at a time.
  __device__ void Init(int consumer_warp, int cluster_size) {
#pragma unroll
    for (int i = 0; i < kMaxStages / kConsumerWarps; ++i) {
      full[i * kConsumerWarps + consumer_warp].Init(kLoaderWarps);
      // A multicast overwrites the stage in every block, so all must have let go of it.
      empty[i * kConsumerWarps + consumer_warp].Init(kConsumerWarps * cluster_size);
    }
    if (consumer_warp == 0) queue.Init();
    FenceBarrierInit();
  }
};

}  // namespace kernelserve::sm90::matmul
