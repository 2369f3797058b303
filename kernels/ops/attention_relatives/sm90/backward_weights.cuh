// The arithmetic on a step's pairs. A row of the accumulators is a key, and a column is a query.
#pragma once

#include <numbers>

#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/attention/sm90/prefill_fragment.cuh"
#include "kernels/ops/attention/sm90/prefill_shared.cuh"
#include "kernels/ops/attention_relatives/sm90/backward_tasks.cuh"
#include "kernels/ops/attention_relatives/sm90/tail.cuh"

namespace kernelserve::relatives::backward {

// A pair's weight, and the slope that makes its ds = slope · (dp - delta), but for the scale.
struct Weight {
  float weight;
  float slope;
};

// A statistic of each query among the thread's columns.
template <int kQueries>
class ColumnValues {
 public:
  __device__ explicit ColumnValues(const float* of_tile) {
    const auto* own = reinterpret_cast<const float2*>(of_tile + prefill::ThreadColumn());
#pragma unroll
    for (int i = 0; i < kQueries / 8; ++i) pairs_[i] = own[i * prefill::kQuad];
  }

  // For elements i and i + 1 of an accumulator.
  __device__ float2 At(int i) const { return pairs_[i / 4]; }

 private:
  float2 pairs_[kQueries / 8];
};

template <int kCount>
__device__ inline void HideUnseen(float (&scores)[kCount], const Args& args, const Task& task,
                                  int first_query) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Runs seen =
        task.SeenBy(args, prefill::ThreadRow(r)).From(first_query + prefill::ThreadColumn());
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int column = prefill::ColumnOf(i);
      const bool shown = (seen.begin <= column && column < seen.end) || column < seen.extra_end;
      if (prefill::RowOf(i) == r && !shown) scores[i] = args.hidden;
    }
  }
}

// Under a softcap, a score becomes its tanh here, so that hiding can follow it.
template <int kCount>
__device__ inline void Adjust(float (&scores)[kCount], const Args& args, const Task& task,
                              const Step& step, int weighing, const float* row_max) {
  if (weighing == kCappedSoftmax) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = prefill::FastTanh(scores[i] * args.scale_over_cap);
  } else if (weighing == kShiftedSoftmax) {
    const ColumnValues<2 * kCount> max(row_max);
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] -= i % 2 == 0 ? max.At(i).x : max.At(i).y;
  }
  if (prefill::Uniform(step.edge) != 0) HideUnseen(scores, args, task, step.first_query);
}

// Packs the weights that weigh(score, -lse) gives, and replaces the scores by the slopes.
template <typename T, int kCount, typename Weigh>
__device__ inline void WeighEach(float (&scores)[kCount], uint32_t (&weights)[kCount / 8][4],
                                 const ColumnValues<2 * kCount>& minus_lse, Weigh weigh) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 shifts = minus_lse.At(i);
    const Weight even = weigh(scores[i], shifts.x);
    const Weight odd = weigh(scores[i + 1], shifts.y);
    weights[i / 8][i / 2 % 4] = gpu::Pack2<T>(even.weight, odd.weight);
    scores[i] = even.slope;
    scores[i + 1] = odd.slope;
  }
}

template <typename T, int kCount>
__device__ inline void Weigh(float (&scores)[kCount], uint32_t (&weights)[kCount / 8][4],
                             const Args& args, int weighing,
                             const ColumnValues<2 * kCount>& minus_lse) {
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  const float scale = args.p.scale;
  if (weighing == kSilu) {
    // With h half the score and t = tanh(h), silu is h(1+t), and twice its slope is
    // (1+t)(1 + h(1-t)). ScoreGradients takes the 2 back.
    const float gain = args.pointwise.gain;
    if (InTail(scores, scale)) {
      return WeighEach<T>(scores, weights, minus_lse, [&](float score, float /*shift*/) -> Weight {
        const float h = score * (0.5F * scale);
        const float sum = OnePlusTanh(h);
        const float gate = sum * gain;
        return {h * gate, fmaf(gate, h * (2 - sum), gate)};
      });
    }
    WeighEach<T>(scores, weights, minus_lse, [&](float score, float /*shift*/) -> Weight {
      const float h = score * (0.5F * scale);
      const float t = prefill::FastTanh(h);
      const float gate = fmaf(t, gain, gain);
      return {h * gate, fmaf(gate, fmaf(-h, t, h), gate)};
    });
  } else if (weighing != kCappedSoftmax) {
    WeighEach<T>(scores, weights, minus_lse, [&](float score, float shift) -> Weight {
      const float weight = prefill::FastExp2(fmaf(score, scale * kLog2E, shift));
      return {weight, weight};
    });
  } else {
    WeighEach<T>(scores, weights, minus_lse, [&](float t, float shift) -> Weight {
      const float weight = prefill::FastExp2(fmaf(t, args.p.softcap * kLog2E, shift));
      return {weight, weight * fmaf(-t, t, 1)};
    });
  }
}

template <typename T, int kCount>
__device__ inline void ScoreGradients(uint32_t (&ds)[kCount / 8][4], const float (&slopes)[kCount],
                                      const float (&dp)[kCount], int weighing,
                                      const ColumnValues<2 * kCount>& minus_delta) {
  const float factor = weighing == kSilu ? 0.5F : 1;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 shifts = minus_delta.At(i);
    ds[i / 8][i / 2 % 4] = gpu::Pack2<T>(slopes[i] * fmaf(dp[i], factor, shifts.x),
                                         slopes[i + 1] * fmaf(dp[i + 1], factor, shifts.y));
  }
}

}  // namespace kernelserve::relatives::backward
