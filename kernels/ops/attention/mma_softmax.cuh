// The online softmax of the matrix-unit attention kernel, for one wave's rows.
#pragma once

#include <numbers>

#include "kernels/lib/mma/tile.cuh"
#include "kernels/ops/attention/device.cuh"

namespace kernelserve::attention {

// Weights are exp((score - max) * scale), for a positive scale. A row's `max` may lag a little
// behind the true one, so that most turns neither reduce it nor rescale the output.
template <typename Isa, int kRowBlocks>
class WaveSoftmax {
 public:
  using Sums = typename Isa::Accumulator;

  __device__ __forceinline__ WaveSoftmax() {
#pragma unroll
    for (State& row : rows_) row = {kHidden, 0};
  }

  // Turns scores into weights, and brings `out` to the same scale.
  template <int kKeyBlocks, int kOutBlocks>
  __device__ __forceinline__ void Weigh(Sums (&scores)[kRowBlocks][kKeyBlocks],
                                        Sums (&out)[kRowBlocks][kOutBlocks], float scale) {
    const float to_exponent = scale * std::numbers::log2e_v<float>;
    float tops[kOwnRows];
    bool outgrown = false;
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      tops[n] = At(scores, n, 0);
#pragma unroll
      for (int j = 1; j < 4 * kKeyBlocks; ++j) tops[n] = fmaxf(tops[n], At(scores, n, j));
      outgrown |= (tops[n] - rows_[n].max) * to_exponent > kMaxLag;
      outgrown |= IsFar(rows_[n].max * to_exponent);
    }
    if (Isa::Any(outgrown)) Raise(tops, scores, out, to_exponent);
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      const float product = rows_[n].max * to_exponent;
      const float offset = IsFar(product) ? 0 : product;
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
  static constexpr float kMaxLag = 4;  // No weight passes 2 to this.

  struct State {
    float max;
    float sum;  // Over this lane's columns only.
  };

  // A weight's exponent is one multiply-add, unless the rounding of max * scale would show. Raise
  // then subtracts `max` from the scores, on every turn.
  __device__ __forceinline__ static bool IsFar(float exponent) { return fabsf(exponent) > 256; }

  // Value j of this lane's row n.
  template <int kBlocks>
  __device__ __forceinline__ static float& At(Sums (&blocks)[kRowBlocks][kBlocks], int n, int j) {
    return blocks[n / Isa::kRows][j / 4].values[n % Isa::kRows][j % 4];
  }

  // Each row decides for itself, so its bits do not depend on the rows that share its wave.
  template <int kKeyBlocks, int kOutBlocks>
  __device__ __forceinline__ void Raise(const float (&tops)[kOwnRows],
                                        Sums (&scores)[kRowBlocks][kKeyBlocks],
                                        Sums (&out)[kRowBlocks][kOutBlocks], float to_exponent) {
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      State& row = rows_[n];
      const float top = Isa::ReduceRow(tops[n], [](float a, float b) { return fmaxf(a, b); });
      const float lag = (top - row.max) * to_exponent;
      const float decay = lag > kMaxLag ? Isa::Exp2(-lag) : 1;
      row = {lag > kMaxLag ? top : row.max, row.sum * decay};
#pragma unroll
      for (int j = 0; j < 4 * kOutBlocks; ++j) At(out, n, j) *= decay;
      const float shift = IsFar(row.max * to_exponent) ? SoftmaxShift(row.max) : 0;
#pragma unroll
      for (int j = 0; j < 4 * kKeyBlocks; ++j) At(scores, n, j) -= shift;
    }
  }

  State rows_[kOwnRows];
};

}  // namespace kernelserve::attention
