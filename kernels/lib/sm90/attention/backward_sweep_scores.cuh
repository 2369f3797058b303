// The softmax of a sweep's step.
//
// Most steps go from products to probabilities at once. The others are first adjusted: scaled or
// capped, masked, shifted by a row maximum and cut to the windows. A hidden score is then -inf.
#pragma once

#include "kernels/lib/sm90/attention/backward_scores.cuh"
#include "kernels/lib/sm90/attention/backward_sweep.cuh"
#include "kernels/lib/sm90/attention/mask_rows.cuh"

namespace kernelserve::attention::fmha::backward {

// ColumnValues' counterpart, for queries that are rows.
struct RowValues {
  float values[2];

  __device__ float2 At(int i) const { return {values[RowOf(i)], values[RowOf(i)]}; }
};

template <typename T, bool kOwnsKeys, int kCount>
__device__ inline void ApplySweepMask(float (&scores)[kCount], const Args& args, const Sweep& sweep,
                                      const SweepStep& step) {
  Mask mask = args.p.mask;
  const int64_t row_stride = kOwnsKeys ? mask.key_stride : mask.query_stride;
  if constexpr (kOwnsKeys) mask.key_stride = mask.query_stride;
  MaskRows rows = {.tile_columns = sweep.columns - step.first_query};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows.offsets[r] =
        step.mask_offset + ThreadRow(r) * row_stride + ThreadColumn() * mask.key_stride;
    rows.columns[r] = ThreadRow(r) < sweep.rows ? rows.tile_columns - ThreadColumn() : 0;
  }
  if (mask.key_stride != 0) return ApplyMaskRows<T, true>(scores, mask, rows);
  // Such as a padding mask, where the rows are keys.
  float bias[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    bias[r] = rows.columns[r] > 0 ? ApplyMask(mask, rows.offsets[r], 0, 0) : 0;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    scores[i] = bias[RowOf(i)] == kHidden ? kHidden : scores[i] + bias[RowOf(i)];
  }
}

// RecomputeRow must arrive at the same bits, up to the shift. row_max() is called only if
// `shifted`.
template <typename T, bool kOwnsKeys, int kCount, typename RowMax>
__device__ inline void AdjustScores(float (&scores)[kCount], const Args& args, const Sweep& sweep,
                                    const SweepStep& step, int group, bool shifted,
                                    RowMax row_max) {
  if (args.p.softcap != 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = FastTanh(scores[i] * args.scale_over_cap);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = __fmul_rn(scores[i], args.p.scale);
  }
  const int coverage = WarpUniform(step.coverage.OfWarpgroup(group));
  if (coverage == kMixed) ApplySweepMask<T, kOwnsKeys>(scores, args, sweep, step);
  if (shifted) SubtractRowMax(scores, row_max());
  if (WarpUniform(step.edge) == 0 && coverage != kMasked) return;
  const int first = step.first_query + ThreadColumn();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = ThreadRow(r);
    const bool used = row < sweep.rows && coverage != kMasked;
    const int begin = sweep.low + row - first;
    const int end = used ? min(sweep.high + row, sweep.columns) - first : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (RowOf(i) == r && (ColumnOf(i) < begin || ColumnOf(i) >= end)) scores[i] = kHidden;
    }
  }
}

// As ToProbabilities. Capped scores are always adjusted.
template <typename T, int kCount, typename Values>
__device__ inline void ToSweepProbabilities(float (&scores)[kCount],
                                            uint32_t (&probs)[kCount / 8][4], const Args& args,
                                            bool adjusted, const Values& minus_lse) {
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  if (args.p.softcap == 0) {
    return MapScores<T>(scores, probs, minus_lse,
                        Exponential{adjusted ? kLog2E : args.p.scale * kLog2E});
  }
  MapScores<T>(scores, probs, minus_lse, [&](float t, float shift) -> Probability {
    const float p = FastExp2(fmaf(t, args.p.softcap * kLog2E, shift));
    return {p, p * fmaxf(fmaf(-t, t, 1), 0)};
  });
}

}  // namespace kernelserve::attention::fmha::backward
