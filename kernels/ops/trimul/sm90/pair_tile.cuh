// How the first and last pass divide a window into tiles, and a tile among threads.
#pragma once

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/lib/sm90/tile.cuh"
#include "kernels/ops/trimul/sm90/passes.h"

namespace kernelserve::trimul {

// 64 rows by 16 columns of f16 values, across a warpgroup (see wgmma.cuh).
using Fragment = uint32_t[4];
// 64 rows by one chunk.
using Accumulator = float[kChunkRows / 2];
inline constexpr int kChunkSteps = kChunkRows / 16;
// A swizzled tile of 64 by 64 f16 values.
inline constexpr int kBoxBytes = 64 * sm90::kRowBytes;

// Divides numbers below 2^31 by a multiplication, as the GPU has no divider.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor)
      : divisor_(divisor),
        shift_(std::bit_width(divisor - 1)),
        factor_((uint64_t{1} << 32) * ((uint64_t{1} << shift_) - divisor) / divisor + 1) {}

  // Leaves the quotient in `value`, and returns the remainder.
  __device__ int Split(uint32_t& value) const {
    const uint32_t whole = value;
    value = (__umulhi(whole, factor_) + whole) >> shift_;
    return static_cast<int>(whole - value * divisor_);
  }

 private:
  uint32_t divisor_;
  uint32_t shift_;
  uint32_t factor_;
};

// A window's tiles, numbered along its rows.
struct Tiling {
  PairWindow window;
  int n;
  int tiles;
  Divisor tiles_per_row;
  Divisor rows;

  Tiling(const Context& context, const PairWindow& of)
      : window(of),
        n(static_cast<int>(context.params.n)),
        tiles(of.tiles()),
        tiles_per_row(of.tiles_per_row()),
        rows(of.rows.size) {}
};

struct PairTile {
  int batch;  // These three count from the window's corner.
  int row;
  int column;
  int pairs;      // Below 64 at the end of a ragged row.
  int64_t first;  // The first pair's index in [B,N,N].

  __device__ PairTile(const Tiling& tiling, uint32_t index) {
    const PairWindow& window = tiling.window;
    const int n = tiling.n;
    column = tiling.tiles_per_row.Split(index) * kTilePairs;
    row = tiling.rows.Split(index);
    batch = static_cast<int>(index);
    pairs = min(kTilePairs, window.columns.size - column);
    first = (int64_t{window.batches.begin + batch} * n + window.rows.begin + row) * n +
            window.columns.begin + column;
  }

  // Which of the tile's pairs this thread holds in the upper (0) and lower (1) half of a fragment.
  __device__ static int Held(int half) {
    return threadIdx.x % sm90::kWarpgroupSize / sm90::kWarpSize * 16 + sm90::LaneIndex() / 4 +
           8 * half;
  }
};

__device__ inline int QuadLane() { return threadIdx.x % 4; }

__device__ inline bool IsGroupLeader() { return threadIdx.x % sm90::kWarpgroupSize == 0; }

__device__ inline void SyncGroup(int group) { sm90::NamedSync(1 + group, sm90::kWarpgroupSize); }

// Like SyncGroup, but only the leader's warp waits.
__device__ inline void SyncGroupLeader(int group, bool leading_warp) {
  if (leading_warp) {
    SyncGroup(group);
  } else {
    sm90::NamedArrive(1 + group, sm90::kWarpgroupSize);
  }
}

// In a shared tile whose rows are channels and whose columns are pairs: this lane's offset for
// moving the step-th 16 channels to or from a fragment, transposed.
__device__ inline uint32_t TransposedOffset(int step) {
  const int lane = sm90::LaneIndex();
  const int warp = threadIdx.x % sm90::kWarpgroupSize / sm90::kWarpSize;
  return step * 16 * sm90::kRowBytes +
         sm90::SwizzledOffset(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
}

// This thread's four values of a table for the step-th 16 columns.
__device__ inline float4 TableEntry(const float* table, int step) {
  return reinterpret_cast<const float4*>(table)[step * 4 + QuadLane()];
}

// Those columns of an accumulator, in its own order, with their biases added.
__device__ inline void AddBias(float (&sums)[8], const Accumulator& acc, const float* biases,
                               int step) {
  const float4 bias = TableEntry(biases, step);
  const float by_column[4] = {bias.x, bias.y, bias.z, bias.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = acc[8 * step + i] + by_column[i / 4 * 2 + i % 2];
}

using sm90::FastTanh;

// Sixteen columns of the output gate, from an accumulator of halved logits.
__device__ inline void GateFragment(Fragment& gate, const Accumulator& acc, const float* biases,
                                    int step) {
  float logits[8];
  AddBias(logits, acc, biases, step);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    gate[i] = gpu::Pack2<gpu::Half>(fmaf(FastTanh(logits[2 * i]), 0.5F, 0.5F),
                                    fmaf(FastTanh(logits[2 * i + 1]), 0.5F, 0.5F));
  }
}

// This thread's place in the stored gate, for a tile's first 16 columns. The next 16 lie
// kWarpgroupSize entries on.
__device__ inline int64_t StoredGateIndex(int tile, int gate_width) {
  return int64_t{tile} * (gate_width / 16) * sm90::kWarpgroupSize +
         threadIdx.x % sm90::kWarpgroupSize;
}

// The mask is divided by 2^this, which brings its largest value to at most 1.
__device__ inline int MaskExponent(const float* maxima) {
  static_assert(kMaskSlots == 4 * sm90::kWarpSize);
  if (maxima == nullptr) return 0;
  const float4 some = __ldcg(reinterpret_cast<const float4*>(maxima) + sm90::LaneIndex());
  const float largest =
      gpu::LaneMax<sm90::kWarpSize>(fmaxf(fmaxf(some.x, some.y), fmaxf(some.z, some.w)));
  return largest > 0 ? max(static_cast<int>(ceilf(log2f(largest))), -126) : 0;
}

}  // namespace kernelserve::trimul
