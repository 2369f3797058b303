// The online softmax of the matrix-unit attention kernels, for one wave's rows.
#pragma once

#include <numbers>

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/mma/tile.cuh"

namespace kernelserve::attention {

// Whether scores need more than a positive scale, which the exponential applies for free.
KS_HOST_DEVICE inline bool AdjustsScores(const Params& p) {
  return p.softcap != 0 || p.mask.present || !(p.scale > 0x1p-100F && p.scale < 0x1p100F);
}

// Probabilities are exp((score - max) * scale), for a positive scale. A row's `max` may lag a
// little behind the true one, so that most steps neither reduce it nor rescale the output.
template <typename Isa, int kRowBlocks>
class WaveSoftmax {
 public:
  using Accumulator = typename Isa::Accumulator;

  __device__ __forceinline__ WaveSoftmax() {
#pragma unroll
    for (State& row : rows_) row = {kHidden, 0};
  }

  // Turns scores into probabilities, and brings `out` to the same scale.
  template <int kKeyBlocks, int kOutBlocks>
  __device__ __forceinline__ void ToProbabilities(Accumulator (&scores)[kRowBlocks][kKeyBlocks],
                                                  Accumulator (&out)[kRowBlocks][kOutBlocks],
                                                  float scale) {
    const float to_exponent = scale * std::numbers::log2e_v<float>;
    float block_max[kOwnRows];
    bool outgrown = false;
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      block_max[n] = At(scores, n, 0);
#pragma unroll
      for (int j = 1; j < 4 * kKeyBlocks; ++j) block_max[n] = fmaxf(block_max[n], At(scores, n, j));
      outgrown |= (block_max[n] - rows_[n].max) * to_exponent > kRescaleThreshold;
      outgrown |= IsHuge(rows_[n].max * to_exponent);
    }
    if (Isa::Any(outgrown)) UpdateRowMax(block_max, scores, out, to_exponent);
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      const float product = rows_[n].max * to_exponent;
      const float offset = IsHuge(product) ? 0 : product;
#pragma unroll
      for (int j = 0; j < 4 * kKeyBlocks; ++j) {
        float& score = At(scores, n, j);
        score = Isa::Exp2(fmaf(score, to_exponent, -offset));
        rows_[n].sum += score;
      }
    }
  }

  __device__ __forceinline__ float Max(int i, int r) const { return rows_[i * Isa::kRows + r].max; }

  // All lanes must call.
  __device__ __forceinline__ float Sum(int i, int r) const {
    return Isa::ReduceRow(rows_[i * Isa::kRows + r].sum, [](float a, float b) { return a + b; });
  }

 private:
  static constexpr int kOwnRows = kRowBlocks * Isa::kRows;
  static constexpr float kRescaleThreshold = 4;  // No probability passes 2 to this.

  struct State {
    float max;
    float sum;  // Over this lane's columns only.
  };

  // A probability's exponent is one multiply-add, unless the rounding of max * scale would show.
  // UpdateRowMax then subtracts `max` from the scores, on every step.
  __device__ __forceinline__ static bool IsHuge(float exponent) { return fabsf(exponent) > 256; }

  // Value j of this lane's row n.
  template <int kBlocks>
  __device__ __forceinline__ static float& At(Accumulator (&blocks)[kRowBlocks][kBlocks], int n,
                                              int j) {
    return blocks[n / Isa::kRows][j / 4].values[n % Isa::kRows][j % 4];
  }

  // Each row decides for itself, so its bits do not depend on the rows that share its wave.
  template <int kKeyBlocks, int kOutBlocks>
  __device__ __forceinline__ void UpdateRowMax(const float (&block_max)[kOwnRows],
                                               Accumulator (&scores)[kRowBlocks][kKeyBlocks],
                                               Accumulator (&out)[kRowBlocks][kOutBlocks],
                                               float to_exponent) {
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      State& row = rows_[n];
      const float top = Isa::ReduceRow(block_max[n], [](float a, float b) { return fmaxf(a, b); });
      const float lag = (top - row.max) * to_exponent;
      const float rescale = lag > kRescaleThreshold ? Isa::Exp2(-lag) : 1;
      row = {lag > kRescaleThreshold ? top : row.max, row.sum * rescale};
#pragma unroll
      for (int j = 0; j < 4 * kOutBlocks; ++j) At(out, n, j) *= rescale;
      const float shift = IsHuge(row.max * to_exponent) ? SoftmaxShift(row.max) : 0;
#pragma unroll
      for (int j = 0; j < 4 * kKeyBlocks; ++j) At(scores, n, j) -= shift;
    }
  }

  State rows_[kOwnRows];
};

}  // namespace kernelserve::attention
