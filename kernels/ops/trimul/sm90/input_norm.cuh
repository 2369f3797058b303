// LayerNorm of x, by producer warps that run ahead of the consumer warpgroups. Each streams a few
// rows at a time through its own buffers, and together they fill one f16 tile, z, which the groups
// take in turn. The norm's weight and bias are in the packed weights.
#pragma once

#include "kernels/lib/sm90/tma.cuh"
#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/trimul/sm90/pair_tile.cuh"

namespace kernelserve::trimul {

struct PairInput {
  const void* x;
  DType dtype;
  float eps;
  const void* mask;  // Null for none.
  DType mask_dtype;
  int mask_element_bytes;
  const float* mask_maxima;
  sm90::L2Hint hint = sm90::L2Hint::kEvictFirst;  // For x, which leaves L2 to a, b and t.

  explicit PairInput(const Context& context)
      : x(context.x),
        dtype(context.params.dtype),
        eps(context.params.eps),
        mask(context.mask),
        mask_dtype(context.mask_dtype),
        mask_element_bytes(SizeOf(context.mask_dtype)),
        mask_maxima(context.mask_maxima) {}

  // Calls body(x) with x as its own type.
  template <typename Body>
  __device__ void WithType(Body body) const {
    if (dtype == DType::kF32) {
      body(static_cast<const float*>(x));
    } else if (dtype == DType::kBF16) {
      body(static_cast<const gpu::BFloat16*>(x));
    } else {
      body(static_cast<const gpu::Half*>(x));
    }
  }
};

struct Moments {
  float mean;
  float variance;

  // The mean is so far from zero that a one-pass variance has lost over eight bits.
  __device__ bool Cancelled() const { return mean * mean > 256 * variance; }
};

// One row, spread over eight lanes: each holds eight values of every 64 (see NormalizedColumn).
template <int kD>
class RowFragment {
 public:
  static constexpr int kLanes = 8;

  template <typename T>
  __device__ void Load(const T* shared_row) {
    using Piece = gpu::Vector<T>;
#pragma unroll
    for (int first = 0; first < kHeld; first += Piece::kSize) {
      uint32_t words[4];
      sm90::LoadShared(
          words, sm90::SharedAddress(shared_row + first * kLanes) + threadIdx.x % kLanes * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (sizeof(T) == 4) {
          values_[first + i] = __uint_as_float(words[i]);
        } else {
          const float2 two = gpu::Unpack2<T>(words[i]);
          values_[first + 2 * i] = two.x;
          values_[first + 2 * i + 1] = two.y;
        }
      }
    }
  }

  __device__ void Normalize(Moments moments, float eps) {
    const float scale = rsqrtf(fmaxf(moments.variance, 0) + eps);
    const float shift = -moments.mean * scale;
#pragma unroll
    for (float& value : values_) value = fmaf(value, scale, shift);
  }

  __device__ void Shift(float by) {
#pragma unroll
    for (float& value : values_) value += by;
  }

  // In one pass, with two partial sums each, as one chain would wait on every addition.
  __device__ Moments Measure() const {
    float sums[2] = {values_[0], values_[1]};
    float squares[2] = {values_[0] * values_[0], values_[1] * values_[1]};
#pragma unroll
    for (int i = 2; i < kHeld; ++i) {
      sums[i % 2] += values_[i];
      squares[i % 2] = fmaf(values_[i], values_[i], squares[i % 2]);
    }
    const float mean = gpu::LaneSum<kLanes>(sums[0] + sums[1]) * (1.0F / kD);
    return {mean, gpu::LaneSum<kLanes>(squares[0] + squares[1]) * (1.0F / kD) - mean * mean};
  }

  __device__ void Store(uint32_t z, int row) const {
#pragma unroll
    for (int box = 0; box < kD / kStageColumns; ++box) {
      Fragment words;
      sm90::PackFragment<gpu::Half>(words, values_, box);
      sm90::StoreShared(z + box * kBoxBytes + sm90::SwizzledOffset(row, threadIdx.x % kLanes),
                        words);
    }
  }

 private:
  static constexpr int kHeld = kD / kLanes;

  float values_[kHeld];
};

// Rows whose moments cancel are rare. They are centred and measured again.
template <int kD, int kCount>
__device__ inline void NormalizeRows(RowFragment<kD> (&rows)[kCount], float eps) {
  Moments moments[kCount];
#pragma unroll 1
  for (bool centred = false;; centred = true) {
    bool cancelled = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      moments[i] = rows[i].Measure();
      cancelled |= moments[i].Cancelled();
    }
    if (!__any_sync(~0U, cancelled) || centred) break;
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i].Shift(moments[i].Cancelled() ? -moments[i].mean : 0);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) rows[i].Normalize(moments[i], eps);
}

// Lives in shared memory. kDepth runs of rows are in flight for each warp.
template <int kD, int kGroups, int kMaxWarps, int kDepth>
class InputNorm {
 public:
  __device__ void Init() {
    for (auto& of_warp : loaded_) {
      for (sm90::Barrier& loaded : of_warp) loaded.Init(1);
    }
    for (sm90::Barrier& ready : ready_) ready.Init(kTilePairs);
    taken_.Init(4);
  }

  // For the producer warps.
  __device__ void Produce(const PairInput& input, const Tiling& tiling, int warp, int warps) {
    if (warp >= kMaxWarps) return;
    input.WithType([&](const auto* x) { Produce(x, input, tiling, warp, min(warps, kMaxWarps)); });
  }

  // For a consumer warpgroup: z and the scaled mask may be read from Await until Release.
  __device__ void Await(int group, int round) { ready_[group].Wait(round % 2); }
  __device__ uint32_t z() const { return sm90::SharedAddress(z_); }
  __device__ float Mask(int half) const { return mask_[PairTile::Held(half)]; }

  __device__ void Read(Fragment (&fragments)[kD / 16]) const {
    const int lane = sm90::LaneIndex();
    const int row = PairTile::Held(0) / 16 * 16 + lane % 16;
#pragma unroll
    for (int step = 0; step < kD / 16; ++step) {
      sm90::LoadMatrices(fragments[step], z() + step / 4 * kBoxBytes +
                                              sm90::SwizzledOffset(row, step % 4 * 2 + lane / 16));
    }
  }

  __device__ void Release() {
    __syncwarp();
    if (sm90::LaneIndex() == 0) taken_.Arrive();
  }

 private:
  static constexpr int kRowsAtOnce = sm90::kWarpSize / RowFragment<kD>::kLanes;
  // A run has a fixed cost, so it is as many rows as the registers hold, up to a quarter tile.
  static constexpr int kRunBytes = std::max(kD <= 64 ? 2048 : 4096, kRowsAtOnce * kD * 4);
  template <typename T>
  static constexpr int kRunRows = kD <= 256 ? kRunBytes / (kD * sizeof(T)) : kRowsAtOnce;

  // The runs of the block's tiles are dealt to the warps in turn.
  template <int kRuns>
  struct RunCursor {
    int number;  // Of the tile.
    PairTile tile;
    int run;

    __device__ RunCursor(const Tiling& tiling, int warp)
        : number(blockIdx.x), tile(tiling, number), run(warp) {}

    // True on entering another tile.
    __device__ bool Advance(const Tiling& tiling, int warps) {
      run += warps;
      if (run < kRuns) return false;
      run -= kRuns;
      number += gridDim.x;
      tile = PairTile(tiling, number);
      return true;
    }
  };

  // Rows past a ragged end keep stale bytes. They only ever reach padding.
  template <typename T, typename Cursor>
  __device__ void Request(const T* x, const PairInput& input, const Tiling& tiling,
                          const Cursor& at, int warp, int slot) {
    if (sm90::LaneIndex() == 0 && at.number < tiling.tiles) {
      const int first = at.run * kRunRows<T>;
      const int bytes = min(max(at.tile.pairs - first, 0), kRunRows<T>) * kD * sizeof(T);
      loaded_[warp][slot].ArriveExpecting(bytes);
      if (bytes > 0) {
        sm90::BulkLoad(sm90::SharedAddress(rows_[warp][slot]), x + (at.tile.first + first) * kD,
                       bytes, loaded_[warp][slot], input.hint);
        if (input.mask != nullptr) {
          const auto* mask = static_cast<const std::byte*>(input.mask) +
                             (at.tile.first + first) * input.mask_element_bytes;
          sm90::PrefetchLine(mask);
        }
      }
    }
  }

  template <typename T>
  __device__ void Produce(const T* x, const PairInput& input, const Tiling& tiling, int warp,
                          int warps) {
    constexpr int kRows = kRunRows<T>;
    using Cursor = RunCursor<kTilePairs / kRows>;
    const int lane = sm90::LaneIndex();
    Cursor ahead(tiling, warp);
#pragma unroll 1
    for (int slot = 0; slot < kDepth; ++slot, ahead.Advance(tiling, warps))
      Request(x, input, tiling, ahead, warp, slot);
    const float mask_scale = ldexpf(1, -MaskExponent(input.mask_maxima));
    sm90::RingCursor<kDepth> slot;
    sm90::RingCursor<kGroups> group;
    uint32_t taken_parity = 1;
    for (Cursor at(tiling, warp); at.number < tiling.tiles; slot.Advance()) {
      // The first two runs bring the tile's mask, while the previous tile waits to be taken.
      const int masked_pair = at.run * sm90::kWarpSize + lane;
      float mask = 1;
      if (input.mask != nullptr && masked_pair < at.tile.pairs) {
        mask = gpu::LoadFloat(input.mask, input.mask_dtype, at.tile.first + masked_pair);
      }

      loaded_[warp][slot.stage].Wait(slot.parity);
      const int own_row = lane / RowFragment<kD>::kLanes;
      RowFragment<kD> rows[kRows / kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
        rows[i].Load(reinterpret_cast<const T*>(rows_[warp][slot.stage]) +
                     (i * kRowsAtOnce + own_row) * kD);
      }
      NormalizeRows(rows, input.eps);

      taken_.Wait(taken_parity);
#pragma unroll
      for (int i = 0; i < kRows / kRowsAtOnce; ++i)
        rows[i].Store(z(), at.run * kRows + i * kRowsAtOnce + own_row);
      if (masked_pair < kTilePairs) mask_[masked_pair] = KeepNonzero(mask * mask_scale, kLeastMask);
      sm90::FenceSharedForAsync();
      __syncwarp();
      if (lane < kRows) ready_[group.stage].Arrive();
      Request(x, input, tiling, ahead, warp, slot.stage);
      ahead.Advance(tiling, warps);
      if (at.Advance(tiling, warps)) {
        group.Advance();
        taken_parity ^= 1;
      }
    }
  }

  alignas(1024) std::byte z_[kD / kStageColumns][kBoxBytes];
  std::byte rows_[kMaxWarps][kDepth][kRunBytes];
  float mask_[kTilePairs];
  sm90::Barrier loaded_[kMaxWarps][kDepth];
  sm90::Barrier ready_[kGroups];
  sm90::Barrier taken_;
};

}  // namespace kernelserve::trimul
