// The Store of fused_linear.sm90. No MMA runs while an epilogue works on the accumulators, so this
// does what it can in steps between k-blocks, on the registers that hold rounded results.
//
//   with a gate      Each subtile of out takes two steps: its gate, and then its store.
//   with a residual  Once the last tile has left those registers, further steps fill them with this
//                    tile's residual, a subtile at a time, through the staging buffer.
#pragma once

#include <cstdint>

#include "kernels/lib/gate.h"
#include "kernels/lib/sm90/copy_async.cuh"
#include "kernels/lib/sm90/gemm/epilogue.cuh"

namespace kernelserve::sm90::gemm {

class LinearStore : public EpilogueStore<> {
 public:
  // Rows of out are aligned and hold 16-bit values. There is a gate or a residual, or neither.
  struct Target {
    Destination out;
    const uint16_t* residual;  // Like out.
    Gate gate;                 // With one, a tile's columns are in the order of StoredRow.
  };

  __device__ LinearStore(const Target& to, uint8_t* staging, int consumer)
      : EpilogueStore(to.out, staging, consumer), target_(to), steps_(gated() ? 2 : 1) {}

  __device__ __forceinline__ void Begin(Accumulators& accum, const WarpgroupTile& wg_tile) {
    if (to_.dtype == DType::kF16) {
      AddAndRound<gpu::Half>(accum);
    } else {
      AddAndRound<gpu::BFloat16>(accum);
    }
    wg_tile_ = wg_tile;
    if (gated()) {
      wg_tile_.column >>= 1;
      wg_tile_.columns >>= 1;
    }
    done_ = 0;
    step_ = 0;
    steps_ = SubtilesOf(wg_tile_) * (gated() ? 2 : 1);
  }

  // For the tile whose MMAs come next. One step starts each subtile's load, and the next ends it.
  __device__ __forceinline__ void Prefetch(const WarpgroupTile& wg_tile) {
    next_ = wg_tile;
    if (target_.residual != nullptr && wg_tile.columns > 0) steps_ += SubtilesOf(wg_tile) + 1;
  }

  __device__ bool pending() const { return step_ < steps_; }

  // The consumers take turns, as in EpilogueStore.
  __device__ int NextStepAfter(int k_blocks) const {
    if (!pending()) return k_blocks;
    if (consumer_ == 1 && step_ + 1 == steps_) return k_blocks - 1;
    const int turns = kConsumers * steps_;
    const int gap = k_blocks >= 2 * turns ? 2 : (k_blocks >= turns ? 1 : 0);
    return gap * (step_ * kConsumers + consumer_ + 1);
  }

  __device__ __forceinline__ void Step() {
    if (!EpilogueStore::pending()) {
      LoadResidual(SubtilesOf(next_) + 1 + step_ - steps_);
    } else if (!gated() || step_ % 2 == 1) {
      EpilogueStore::Step();
    } else {
      GateSubtile();
    }
    ++step_;
  }

 private:
  __device__ static int SubtilesOf(const WarpgroupTile& wg_tile) {
    return static_cast<int>(CeilDiv(static_cast<uint32_t>(wg_tile.columns), kSubtile));
  }

  __device__ bool gated() const { return target_.gate != Gate::kNone; }

  template <typename T>
  __device__ __forceinline__ void AddAndRound(const Accumulators& accum) {
    if (target_.residual == nullptr) return Round<T>(accum);
#pragma unroll
    for (int i = 0; i < kAccumulators / 2; ++i) {
      uint32_t& pair = held_[i / 4][i % 4];
      const float2 residual = gpu::Unpack2<T>(pair);
      pair = gpu::Pack2<T>(accum[2 * i] + residual.x, accum[2 * i + 1] + residual.y);
    }
  }

  // Takes the subtile before this one into the registers, and asks for this one. A warp loads the
  // rows that it holds. What lies outside the tile stays arbitrary, and is never stored.
  __device__ __forceinline__ void LoadResidual(int subtile) {
    const uint32_t buffer = SharedAddress(staging_);
    if (subtile == 0) {
      WaitStoresRead();
      NamedSync(1 + consumer_, kWarpgroupSize);
    }
    WaitCopies<0>();
    __syncwarp();
#pragma unroll
    for (int before = 0; before < kSubtiles; ++before) {
      if (before + 1 != subtile) continue;
#pragma unroll
      for (int i = 0; i < kSubtileFragments; ++i) {
        LoadMatrices(held_[before * kSubtileFragments + i], buffer + FragmentOffset(i));
      }
    }
    __syncwarp();
    const int chunk = LaneIndex() % 8;
    const int column = subtile * kSubtile + 8 * chunk;
    const int first_row = threadIdx.x % kWarpgroupSize / kWarpSize * 16 + LaneIndex() / 8;
    const uint16_t* from =
        target_.residual + int64_t{next_.row + first_row} * to_.pitch + next_.column + column;
#pragma unroll
    for (int row = first_row; row < first_row + 16; row += 4, from += int64_t{4} * to_.pitch) {
      if (row < next_.rows && column < next_.columns) {
        CopyAsync(buffer + SwizzledOffset(row, chunk), from, sizeof(uint4));
      }
    }
    CommitCopies();
  }

  // Turns the two subtiles of products behind the next subtile of out into that one. The second
  // pair passes through the registers of the first, so that the arithmetic is compiled only once.
  __device__ __forceinline__ void GateSubtile() {
    if (done_ > 0) CopyFragments<0, 2 * kSubtileFragments, 2 * kSubtileFragments>();
    if (target_.gate == Gate::kSilu) {
      GateFirstPair<FastSilu>();
    } else if (target_.gate == Gate::kGelu) {
      GateFirstPair<FastGelu>();
    } else {
      GateFirstPair<FastGeluTanh>();
    }
    if (done_ > 0) CopyFragments<kSubtileFragments, 0, kSubtileFragments>();
  }

  template <int kTo, int kFrom, int kCount>
  __device__ __forceinline__ void CopyFragments() {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) held_[kTo + i / 4][i % 4] = held_[kFrom + i / 4][i % 4];
  }

  // A fragment's first two words are gates, and its other two their partners.
  template <float (*kActivation)(float)>
  __device__ __forceinline__ void GateFirstPair() {
    const auto apply = [&]<typename T>(T /*type*/) __attribute__((always_inline)) {
#pragma unroll
      for (int i = 0; i < 4 * kSubtileFragments; ++i) {
        const float2 gate = gpu::Unpack2<T>(held_[i / 2][i % 2]);
        const float2 up = gpu::Unpack2<T>(held_[i / 2][i % 2 + 2]);
        held_[i / 4][i % 4] = gpu::Pack2<T>(kActivation(gate.x) * up.x, kActivation(gate.y) * up.y);
      }
    };
    if (to_.dtype == DType::kF16) {
      apply(gpu::Half());
    } else {
      apply(gpu::BFloat16());
    }
  }

  const Target& target_;
  WarpgroupTile next_ = {};
  int step_ = 0;
  int steps_;  // At first those of EpilogueStore's dry run.
};

}  // namespace kernelserve::sm90::gemm
