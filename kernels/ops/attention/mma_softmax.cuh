// The online softmax of the matrix-unit attention kernel, for one wave's rows.
#pragma once

#include <numbers>

#include "kernels/backends/mma/tile.cuh"
#include "kernels/ops/attention/device.cuh"

namespace kernelserve::attention {

// Weights are exp((score - max) * scale), for a positive scale. Subtracting first costs an
// instruction, but keeps the largest weight at 1 however large the scores are.
template <typename Isa, int kRowBlocks>
class WaveSoftmax {
 public:
  using Sums = typename Isa::Sums;

  __device__ __forceinline__ WaveSoftmax() {
#pragma unroll
    for (State& row : rows_) row = {kHidden, 0};
  }

  // Turns scores into weights, and brings `out` to the same scale.
  template <int kKeyBlocks, int kOutBlocks>
  __device__ __forceinline__ void Weigh(Sums (&scores)[kRowBlocks][kKeyBlocks],
                                        Sums (&out)[kRowBlocks][kOutBlocks], float scale) {
    const float to_exponent = scale * std::numbers::log2e_v<float>;
#pragma unroll
    for (int n = 0; n < kRowBlocks * Isa::kRows; ++n) {
      const int i = n / Isa::kRows;
      const int r = n % Isa::kRows;
      State& row = rows_[n];
      float max = row.max;
#pragma unroll
      for (int j = 0; j < 4 * kKeyBlocks; ++j) max = fmaxf(max, scores[i][j / 4].values[r][j % 4]);
      max = Isa::ReduceRow(max, [](float a, float b) { return fmaxf(a, b); });
      const float shift = SoftmaxShift(max);
      const float decay = Isa::Exp2((row.max - shift) * to_exponent);
      row = {max, row.sum * decay};
#pragma unroll
      for (int j = 0; j < 4 * kKeyBlocks; ++j) {
        float& score = scores[i][j / 4].values[r][j % 4];
        score = Isa::Exp2((score - shift) * to_exponent);
        row.sum += score;
      }
#pragma unroll
      for (int j = 0; j < 4 * kOutBlocks; ++j) out[i][j / 4].values[r][j % 4] *= decay;
    }
  }

  __device__ __forceinline__ float Max(int i, int r) const { return rows_[i * Isa::kRows + r].max; }

  // All lanes must call.
  __device__ __forceinline__ float Sum(int i, int r) const {
    return Isa::ReduceRow(rows_[i * Isa::kRows + r].sum, [](float a, float b) { return a + b; });
  }

 private:
  struct State {
    float max;
    float sum;  // Over this lane's columns only.
  };

  State rows_[kRowBlocks * Isa::kRows];
};

}  // namespace kernelserve::attention
