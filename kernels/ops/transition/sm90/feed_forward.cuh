// The transition's products, on 64 rows that a warpgroup holds in registers.
//
// The weights are too large for shared memory, so they stream from L2 in chunks of the inner width,
// which all warpgroups of a block share. A chunk's gated values go from one product to the next in
// registers.
#pragma once

#include <cstddef>

#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::transition {

inline constexpr int kChunk = 32;

// A packed chunk is swizzled tiles, one for each 64 channels. First come those that widen, whose
// rows are the chunk's halved gate weights and then its up weights. Then come those that narrow,
// whose rows are the chunk's columns of the down weights.
inline constexpr int kWidenTileBytes = 2 * kChunk * sm90::kRowBytes;
inline constexpr int kNarrowTileBytes = kChunk * sm90::kRowBytes;
KS_HOST_DEVICE constexpr int NarrowOffset(int channels) { return channels / 64 * kWidenTileBytes; }
KS_HOST_DEVICE constexpr int ChunkBytes(int channels) { return 3 * kChunk * channels * 2; }

template <int kChannels>
struct ChunkRing {
  static constexpr int kBytes = ChunkBytes(kChannels);
  static constexpr int kStages = (216 << 10) / kBytes;
  using Cursor = sm90::RingCursor<kStages>;

  alignas(1024) std::byte stages[kStages][kBytes];
  sm90::Ring<kStages> barriers;

  // For one thread of the block: all the chunks, `rounds` times over.
  __device__ void Feed(const std::byte* packed, int chunks, int rounds) {
    Cursor at;
    for (int round = 0; round < rounds; ++round) {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk, at.Advance()) {
        sm90::Barrier& full = barriers.Acquire(at, kBytes);
        sm90::BulkLoad(sm90::SharedAddress(stages[at.stage]), packed + int64_t{chunk} * kBytes,
                       kBytes, full);
      }
    }
  }

  // Every consumer warp releases every stage.
  __device__ void Release(Cursor at) {
    if (sm90::LaneIndex() == 0) barriers.Release(at);
  }

  // A warpgroup without rows must still let the stream pass.
  __device__ void Skip(Cursor& at, int chunks) {
#pragma unroll 1
    for (; chunks > 0; --chunks, at.Advance()) {
      barriers.WaitFull(at);
      __syncwarp();
      Release(at);
    }
  }
};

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

}  // namespace kernelserve::transition
