// The transition's products, on 64 rows that a warpgroup holds in registers.
//
// The weights are too large for shared memory, so they stream from L2 in chunks of the inner width,
// which all warpgroups of a block share. A chunk's gated values go from one product to the next in
// registers.
//
// A block has one producer thread, which streams the weights, and two or three consumer warpgroups.
// Each takes its own tiles of 64 rows from the load to the store, and does one thing at a time. The
// tensor cores stay busy because the warpgroups are some chunks apart: while one gates, loads or
// stores, the others multiply.
#pragma once

#include <algorithm>
#include <cstddef>

#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::pairformer {

inline constexpr int kChunk = 32;
inline constexpr int kTileRows = 64;

KS_HOST_DEVICE constexpr int Groups(int channels) { return channels == 256 ? 2 : 3; }
constexpr int Threads(int channels) { return (Groups(channels) + 1) * sm90::kWarpgroupSize; }

// A packed chunk is swizzled tiles, one for each 64 channels. First come those that widen, whose
// rows are the chunk's halved gate weights and then its up weights. Then come those that narrow,
// whose rows are the chunk's columns of the down weights.
inline constexpr int kWidenTileBytes = 2 * kChunk * sm90::kRowBytes;
inline constexpr int kNarrowTileBytes = kChunk * sm90::kRowBytes;
KS_HOST_DEVICE constexpr int NarrowOffset(int channels) { return channels / 64 * kWidenTileBytes; }
KS_HOST_DEVICE constexpr int ChunkBytes(int channels) { return 3 * kChunk * channels * 2; }

// For a problem of `transition`: the gate's weights are this input, and up and down follow it.
Packing PackFeedForward(const Problem& problem, int gate_weight);

// How a grid takes its tiles.
struct Rounds {
  // A warpgroup takes about as long to store a tile and load the next as the others take for `lag`
  // stages, of which a tile has `stages`.
  Rounds(int64_t all_tiles, int processors, int channels, int stages_of_tile, int wanted_lag)
      : tiles(static_cast<int>(all_tiles)),
        blocks(std::min(processors, tiles)),
        count(CeilDiv(tiles, blocks * Groups(channels))),
        stages(stages_of_tile),
        lag(count > 1 ? std::min(wanted_lag, stages) : 0) {}

  int tiles;
  int blocks;
  int count;
  int stages;
  int lag;  // A warpgroup starts once the one before it has done this many stages; 0 for at once.
};

template <int kChannels, int kRingKiB = 216>
struct ChunkRing {
  static constexpr int kBytes = ChunkBytes(kChannels);
  static constexpr int kStages = (kRingKiB << 10) / kBytes;
  static constexpr int kGroups = Groups(kChannels);
  using Cursor = sm90::RingCursor<kStages>;

  alignas(1024) std::byte stages[kStages][kBytes];
  sm90::Ring<kStages> barriers;

  // For one thread, before a barrier. Every consumer warp releases every stage.
  __device__ void Init() {
    barriers.Init(4 * kGroups);
    sm90::FenceBarrierInit();
  }

  // For the producer: fills the next `count` stages with `bytes` each.
  __device__ void Feed(Cursor& at, const std::byte* packed, int count, int bytes = kBytes) {
#pragma unroll 1
    for (; count > 0; --count, packed += bytes, at.Advance()) {
      sm90::Barrier& full = barriers.Acquire(at, bytes);
      sm90::BulkLoad(sm90::SharedAddress(stages[at.stage]), packed, bytes, full);
    }
  }
};

// A consumer warpgroup's way through its tiles, and through the ring. It takes the named barriers
// from 1 to Groups() - 1.
template <typename Ring>
class ChunkReader {
 public:
  __device__ ChunkReader(Ring& ring, const Rounds& rounds, int group)
      : ring_(ring), rounds_(rounds), group_(group) {}

  __device__ int first_tile() const { return group_ * gridDim.x + blockIdx.x; }

  // Calls body(tile, next tile). Tiles go round the blocks first, so that a last, partial round is
  // spread over all of them.
  template <typename Body>
  __device__ void ForEachTile(Body body) {
    const int stride = kGroups * gridDim.x;
    int tile = first_tile();
    for (int left = rounds_.count; left > 0; --left, tile += stride) {
      if (left == 1) sm90::PdlLaunchDependents();
      if (tile < rounds_.tiles) {
        body(tile, tile + stride);
        continue;
      }
      // A warpgroup without a tile must still let the stream pass.
#pragma unroll 1
      for (int stage = 0; stage < rounds_.stages; ++stage) {
        Await();
        __syncwarp();
        Release();
      }
    }
  }

  // Before a tile's first stage.
  __device__ void AwaitTurn() {
    if (used_ == 0 && rounds_.lag > 0 && group_ > 0) {
      sm90::NamedSync(group_, 2 * sm90::kWarpgroupSize);
    }
  }

  // Waits for the stage that is `ahead` after the next, which is 0 or 1, and gives its address.
  __device__ uint32_t Await(int ahead = 0) {
    auto at = at_;
    if (ahead > 0) at.Advance();
    ring_.barriers.WaitFull(at);
    return sm90::SharedAddress(ring_.stages[at.stage]);
  }

  // Of the next stage.
  __device__ void Release() {
    if (sm90::LaneIndex() == 0) ring_.barriers.Release(at_);
    at_.Advance();
    if (++used_ == rounds_.lag && group_ + 1 < kGroups) {
      sm90::NamedArrive(group_ + 1, 2 * sm90::kWarpgroupSize);
    }
  }

 private:
  static constexpr int kGroups = Ring::kGroups;

  Ring& ring_;
  const Rounds& rounds_;
  int group_;
  int used_ = 0;
  Ring::Cursor at_;
};

// Runs feed(cursor) for each round on the producer, and consume(reader, group) on the others.
template <typename Ring, typename Feed, typename Consume>
__device__ void RunRoles(Ring& ring, const Rounds& rounds, Feed feed, Consume consume) {
  const int group = sm90::WarpgroupIndex();
  if (group == Ring::kGroups) {
    sm90::ShrinkRegisters<24>();
    if (threadIdx.x % sm90::kWarpgroupSize == 0) {
      typename Ring::Cursor at;
      for (int round = 0; round < rounds.count; ++round) feed(at);
    }
  } else {
    sm90::GrowRegisters<Ring::kGroups == 2 ? 240 : 160>();
    ChunkReader<Ring> reader(ring, rounds, group);
    consume(reader, group);
  }
}

// A warpgroup's normalised rows, as the left factor of products. With 256 channels the registers
// cannot hold them all beside the accumulators, so the first 64 go to shared memory.
template <int kChannels>
struct LeftFactor {
  static constexpr int kSharedSteps = kChannels == 256 ? 4 : 0;
  static constexpr int kSharedBytes = kSharedSteps * 64 * 32;

  uint32_t fragments[kChannels / 16][4];
  uint32_t tile;

  // Between writing the fragments and the first product. `barrier` is the warpgroup's own.
  __device__ void Settle(int barrier) {
    if constexpr (kSharedSteps > 0) {
      const int lane = sm90::LaneIndex();
      const int row = threadIdx.x % sm90::kWarpgroupSize / sm90::kWarpSize * 16 + lane % 16;
#pragma unroll
      for (int step = 0; step < kSharedSteps; ++step) {
        sm90::StoreMatrices(tile + sm90::SwizzledOffset(row, 2 * step + lane / 16),
                            fragments[step]);
      }
      sm90::FenceSharedForAsync();
      sm90::NamedSync(barrier, sm90::kWarpgroupSize);
    }
#pragma unroll
    for (int step = kSharedSteps; step < kChannels / 16; ++step) {
      sm90::KeepInRegisters(fragments[step]);
    }
  }

  __device__ void Multiply(float (&wide)[kChunk], sm90::KMajor weights) const {
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      const sm90::KMajor b = weights.Offset(step / 4 * kWidenTileBytes).KStep(step % 4);
      if (step < kSharedSteps) {
        sm90::Mma<gpu::BFloat16>(wide, sm90::KMajor(tile).KStep(step), b, step > 0);
      } else {
        sm90::Mma<gpu::BFloat16>(wide, fragments[step], b, step > 0);
      }
    }
  }
};

// rows += factor * down(silu(gate(normal)) * up(normal)) over the chunk at `stage`, with a factor
// for each half of PairRows. The two products do not overlap, so the gated values can take the
// registers of the first one's result.
template <int kChannels>
__device__ inline void AddChunk(float (&rows)[kChannels / 2], const LeftFactor<kChannels>& normal,
                                const float (&factor)[2], uint32_t stage) {
  float wide[kChunk] = {};  // The gate's halved logits, then the up values.
  sm90::MmaFence();
  normal.Multiply(wide, sm90::KMajor(stage));
  sm90::MmaCommit();
  sm90::MmaWait();
  sm90::KeepInRegisters(wide);

  // silu(2h) = h + h * tanh(h), which takes one instruction of the special-function unit.
  const auto value = [&](int i) {
    return fmaf(wide[i], sm90::FastTanh(wide[i]), wide[i]) *
           (wide[kChunk / 2 + i] * factor[i / 2 % 2]);
  };
  uint32_t gated[kChunk / 16][4];
#pragma unroll
  for (int i = 0; i < kChunk / 4; ++i) {
    gated[i / 4][i % 4] = gpu::Pack2<gpu::BFloat16>(value(2 * i), value(2 * i + 1));
  }
#pragma unroll
  for (auto& fragment : gated) sm90::KeepInRegisters(fragment);

  const sm90::MNMajor down(stage + NarrowOffset(kChannels), kNarrowTileBytes);
  sm90::MmaFence();
#pragma unroll
  for (int step = 0; step < kChunk / 16; ++step) {
    sm90::Mma<gpu::BFloat16>(rows, gated[step], down.KStep(step), true);
  }
  sm90::MmaCommit();
  sm90::MmaWait();
  sm90::KeepInRegisters(rows);
}

}  // namespace kernelserve::pairformer
