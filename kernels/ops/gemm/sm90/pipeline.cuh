// The shared memory of a block, and the queues between its scheduler, loader and consumers.
#pragma once

#include <cstdint>

#include "kernels/backends/sm90/sync.cuh"
#include "kernels/backends/sm90/tile.cuh"
#include "kernels/ops/gemm/sm90/work.h"

namespace kernelserve::sm90::matmul {

inline constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
inline constexpr int kSquare = 64;  // The side of a square swizzled tile.
inline constexpr int kSquareBytes = kSquare * kRowBytes;
inline constexpr int kRingBytes = 194 << 10;
inline constexpr int kMaxStages = 16;
inline constexpr int kMaxLookahead = 4;

// How the ring is cut up. A stage is one k-block of the left operand, then one of the right.
// Narrower tiles get more stages.
struct StageLayout {
  int left_bytes;
  int bytes;
  int count;

  static StageLayout For(int left_rows, int right_rows) {
    const int bytes = (left_rows + right_rows) * kRowBytes;
    return {left_rows * kRowBytes, bytes, std::min(kRingBytes / bytes, kMaxStages)};
  }
};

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

// Hands tiles from the scheduler to the loader and to each consumer warp.
template <int kDepth>
struct TileQueue {
  using Cursor = RingCursor<kDepth>;

  Ring<kDepth> ring;
  Tile tiles[kDepth];

  __device__ void Init() { ring.Init(1 + kConsumerWarps); }

  __device__ void WaitForRoom(Cursor at) { ring.empty[at.stage].Wait(at.parity ^ 1); }

  __device__ void Push(Cursor& at, const Tile& tile) {
    tiles[at.stage] = tile;
    ring.full[at.stage].Arrive();
    at.Advance();
  }

  // For a thread on its own.
  __device__ Tile Pop(Cursor& at) {
    ring.WaitFull(at);
    const Tile tile = tiles[at.stage];
    ring.Release(at);
    at.Advance();
    return tile;
  }

  __device__ Tile PopAsWarp(Cursor& at) {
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
  uint8_t staging[kConsumers][2 * kSquareBytes];
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
  TileQueue<Scheduler::kLookahead> queue;
  typename Scheduler::Shared scheduler;

  // Called by one whole warp.
  __device__ void Init(int cluster_size) {
    const int lane = LaneIndex();
    if (lane < kMaxStages) {
      full[lane].Init(1);
      // A multicast overwrites the stage in both blocks, so both must have let go of it.
      empty[lane].Init(kConsumerWarps * cluster_size);
    }
    if (lane == 0) {
      queue.Init();
      scheduler.Init();
    }
    FenceBarrierInit();
  }
};

}  // namespace kernelserve::sm90::matmul
