// LayerNorm of t, from a shared tile whose rows are channels into MMA fragments. Four neighbouring
// lanes share a pair, so its statistics take two shuffles.
#pragma once

#include "kernels/ops/trimul/sm90/pair_tile.cuh"

namespace kernelserve::trimul {

// In the units of the scaled t.
struct NormLimits {
  float eps;
  float least_deviation;
};

// Normalising a pair's values is value * scale + shift.
struct RowNorm {
  float scale;
  float shift;
  bool imprecise;  // See IsImprecise.
};

// One pass is enough here: its cancellation in f32 is far below the rounding of f16 values.
template <int kSteps>
__device__ inline void MeasureRows(RowNorm (&rows)[2], uint32_t tile, NormLimits limits) {
  float sums[4] = {};
  float squares[4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Fragment t;
    sm90::LoadMatrices<true>(t, tile + TransposedOffset(step));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = gpu::Unpack2<gpu::Half>(t[i]);
      sums[i] += values.x + values.y;
      squares[i] = fmaf(values.x, values.x, fmaf(values.y, values.y, squares[i]));
    }
  }
  constexpr float kShare = 1.0F / (16 * kSteps);
  // The variance stays above its own rounding error, so that equal values give zeros.
  constexpr float kRounding = 0x1p-22F;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float mean = gpu::LaneSum<4>(sums[half] + sums[2 + half]) * kShare;
    const float mean_square = gpu::LaneSum<4>(squares[half] + squares[2 + half]) * kShare;
    const float variance = fmaxf(mean_square - mean * mean, mean_square * kRounding) + limits.eps;
    const float scale = rsqrtf(variance);
    rows[half] = {scale, -mean * scale, IsImprecise(mean, variance, limits.least_deviation)};
  }
}

// Asks for the f32 computation if an imprecise pair holds anything but exact zeros, as a masked one
// does.
template <int kSteps>
__device__ inline void ReportImprecise(const RowNorm (&rows)[2], uint32_t tile,
                                       FallbackState* fallback) {
  if (!__any_sync(~0U, rows[0].imprecise || rows[1].imprecise)) return;
  uint32_t bits[2] = {};
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    Fragment t;
    sm90::LoadMatrices<true>(t, tile + TransposedOffset(step));
    bits[0] |= t[0] | t[2];
    bits[1] |= t[1] | t[3];
  }
  if ((rows[0].imprecise && bits[0] != 0) || (rows[1].imprecise && bits[1] != 0))
    fallback->needed = 1;
}

// Reads the tile twice, as keeping it in f32 would take too many registers.
template <int kSteps>
__device__ inline void NormalizeSums(Fragment (&t)[kSteps], uint32_t tile, const float* weights,
                                     const float* biases, NormLimits limits,
                                     FallbackState* fallback) {
  RowNorm rows[2];
  MeasureRows<kSteps>(rows, tile, limits);
  ReportImprecise<kSteps>(rows, tile, fallback);
  __syncwarp();  // Keeps the compiler from merging the two reads.
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    sm90::LoadMatrices<true>(t[step], tile + TransposedOffset(step));
    const float4 weight = TableEntry(weights, step);
    const float4 bias = TableEntry(biases, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = gpu::Unpack2<gpu::Half>(t[step][i]);
      const RowNorm row = rows[i % 2];
      t[step][i] =
          gpu::Pack2<gpu::Half>(fmaf(fmaf(values.x, row.scale, row.shift),
                                     i < 2 ? weight.x : weight.z, i < 2 ? bias.x : bias.z),
                                fmaf(fmaf(values.y, row.scale, row.shift),
                                     i < 2 ? weight.y : weight.w, i < 2 ? bias.y : bias.w));
    }
  }
}

}  // namespace kernelserve::trimul
