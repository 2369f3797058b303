// The arithmetic on a step's pairs. A row of the accumulators is a key, and a column is a query.
#pragma once

#include <numbers>

#include "kernels/lib/sm90/attention/backward_task.cuh"
#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/attention/warp_uniform.cuh"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::attention::fmha::backward {

// A pair's probability, and the slope that makes its ds = slope · (dp - delta), but for the scale.
struct Probability {
  float p;
  float slope;
};

// The softmax's, from a score and -lse in base 2.
struct Exponential {
  float to_log2;

  __device__ Probability operator()(float score, float shift) const {
    const float p = FastExp2(fmaf(score, to_log2, shift));
    return {p, p};
  }
};

// A statistic of each query among the thread's columns.
template <int kQueries>
class ColumnValues {
 public:
  __device__ explicit ColumnValues(const float* of_tile) {
    const auto* own = reinterpret_cast<const float2*>(of_tile + ThreadColumn());
#pragma unroll
    for (int i = 0; i < kQueries / 8; ++i) pairs_[i] = own[i * kQuad];
  }

  // For elements i and i + 1 of an accumulator.
  __device__ float2 At(int i) const { return pairs_[i / 4]; }

 private:
  float2 pairs_[kQueries / 8];
};

template <int kCount>
__device__ inline void MaskUnseen(float (&scores)[kCount], const Args& args, const Task& task,
                                  int first_query) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Ranges seen = task.SeenBy(args, ThreadRow(r)).From(first_query + ThreadColumn());
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int column = ColumnOf(i);
      const bool shown = (seen.begin <= column && column < seen.end) || column < seen.extra_end;
      if (RowOf(i) == r && !shown) scores[i] = args.hidden;
    }
  }
}

// Whether a tile's row maxima must be subtracted; see TileShape::row_max_at.
__device__ inline bool IsShifted(const float* row_max) { return !isnan(row_max[0]); }

template <int kCount, typename Values>
__device__ inline void SubtractRowMax(float (&scores)[kCount], const Values& max) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] -= i % 2 == 0 ? max.At(i).x : max.At(i).y;
}

// Under a softcap, a score becomes its tanh here, so that hiding can follow it.
template <int kCount>
__device__ inline void CapShiftAndMask(float (&scores)[kCount], const Args& args, const Task& task,
                                       const Step& step, const float* row_max) {
  if (args.p.softcap != 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = FastTanh(scores[i] * args.scale_over_cap);
  } else if (IsShifted(row_max)) {
    SubtractRowMax(scores, ColumnValues<2 * kCount>(row_max));
  }
  if (WarpUniform(step.masked) != 0) MaskUnseen(scores, args, task, step.first_query);
}

// Packs the probabilities that function(score, -lse) gives, and replaces the scores by the slopes.
template <typename T, int kCount, typename Values, typename Function>
__device__ inline void MapScores(float (&scores)[kCount], uint32_t (&probs)[kCount / 8][4],
                                 const Values& minus_lse, Function function) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 shifts = minus_lse.At(i);
    const Probability even = function(scores[i], shifts.x);
    const Probability odd = function(scores[i + 1], shifts.y);
    probs[i / 8][i / 2 % 4] = gpu::Pack2<T>(even.p, odd.p);
    scores[i] = even.slope;
    scores[i + 1] = odd.slope;
  }
}

template <typename T, int kCount>
__device__ inline void ToProbabilities(float (&scores)[kCount], uint32_t (&probs)[kCount / 8][4],
                                       const Args& args, int scoring,
                                       const ColumnValues<2 * kCount>& minus_lse) {
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  const float scale = args.p.scale;
  if (scoring == Step::kSilu) {
    // With h half the score and t = tanh(h), silu is h(1+t), and twice its slope is
    // (1+t)(1 + h(1-t)). ScoreGradients takes the 2 back.
    const float gain = args.pointwise.gain;
    if (InTail(scores, scale)) {
      return MapScores<T>(scores, probs, minus_lse,
                          [&](float score, float /*shift*/) -> Probability {
                            const float h = score * (0.5F * scale);
                            const float sum = OnePlusTanh(h);
                            const float gate = sum * gain;
                            return {h * gate, fmaf(gate, h * (2 - sum), gate)};
                          });
    }
    MapScores<T>(scores, probs, minus_lse, [&](float score, float /*shift*/) -> Probability {
      const float h = score * (0.5F * scale);
      const float t = FastTanh(h);
      const float gate = fmaf(t, gain, gain);
      return {h * gate, fmaf(gate, fmaf(-h, t, h), gate)};
    });
  } else if (scoring == Step::kSoftmax) {
    MapScores<T>(scores, probs, minus_lse, Exponential{scale * kLog2E});
  } else {
    MapScores<T>(scores, probs, minus_lse, [&](float t, float shift) -> Probability {
      const float p = FastExp2(fmaf(t, args.p.softcap * kLog2E, shift));
      return {p, p * fmaf(-t, t, 1)};
    });
  }
}

template <typename T, int kCount, typename Values>
__device__ inline void ScoreGradients(uint32_t (&ds)[kCount / 8][4], const float (&slopes)[kCount],
                                      const float (&dp)[kCount], int scoring,
                                      const Values& minus_delta) {
  const float factor = scoring == Step::kSilu ? 0.5F : 1;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 shifts = minus_delta.At(i);
    ds[i / 8][i / 2 % 4] = gpu::Pack2<T>(slopes[i] * fmaf(dp[i], factor, shifts.x),
                                         slopes[i + 1] * fmaf(dp[i + 1], factor, shifts.y));
  }
}

}  // namespace kernelserve::attention::fmha::backward
