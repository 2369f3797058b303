// silu and gelu_tanh, as a score function of attention's main loop.
#pragma once

#include "kernels/lib/activations.h"
#include "kernels/ops/attention/sm90/prefill_masks.cuh"
#include "kernels/ops/attention_relatives/sm90/hstu_rule.h"
#include "kernels/ops/attention_relatives/sm90/tail.cuh"

namespace kernelserve::relatives {

namespace prefill = attention::prefill;

// Both activations are h + h·tanh(u), where h is half the score: one special-function instruction
// for each pair, as in a softmax. Both are 0 at 0, so that is the score of a hidden key.
class PointwiseScores {
 public:
  using Args = prefill::Args;
  using Task = prefill::Task;

  __device__ explicit PointwiseScores(const Args& args) : args_(args) {}

  __device__ static attention::Range KeysFor(const Args& args, const attention::Sequence& s,
                                             const Task& task) {
    const int end = task.first_query + task.rows;
    if (!args.pointwise.hstu_rule) return VisibleKeys(args.p, s, task.first_query, end - 1);
    // The first query sees furthest back, and only a contextual one sees ahead.
    const Runs first = RuleOf(args, task).KeysOf(task.first_query);
    const int64_t begin = attention::Clamp(first.begin, 0, s.keys);
    return {begin, attention::Clamp(max(first.end, end), begin, s.keys)};
  }

  __device__ static prefill::ClearKeys PlainKeys(const Args& args, const Task& task,
                                                 int first_row) {
    if (!args.pointwise.hstu_rule) return prefill::ClearKeys::InWindow(task, first_row);
    const HstuRule rule = RuleOf(args, task);
    const int first = task.first_query + first_row;
    return {rule.KeysOf(first + prefill::kGroupRows - 1).begin - task.skipped_keys,
            min(min(first, rule.first_target) - task.skipped_keys, task.keys)};
  }

  template <typename T, int kCount>
  __device__ static void Adjust(float (&scores)[kCount], const Args& args, const Task& task,
                                int key, int first_row) {
    if (PlainKeys(args, task, first_row).Cover(key, 2 * kCount)) return;
    if (!args.pointwise.hstu_rule) return prefill::HideOutsideWindow(scores, task, key, 0);
    Runs seen[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      seen[r] = RuleOf(args, task)
                    .KeysOf(task.first_query + prefill::ThreadRow(r))
                    .From(task.skipped_keys + key + prefill::ThreadColumn());
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!seen[prefill::RowOf(i)].Contain(prefill::ColumnOf(i))) scores[i] = 0;
    }
  }

  template <int kCount>
  __device__ bool Weigh(float (&scores)[kCount], float (& /*factors*/)[2]) const {
    const bool gelu = args_.pointwise.gelu;
    if (InTail(scores, args_.p.scale)) {
      Activate(scores, [&](float h) { return h * OnePlusTanh(gelu ? GeluInner(h) : h); });
    } else if (gelu) {
      Activate(scores, [](float h) { return fmaf(h, prefill::FastTanh(GeluInner(h)), h); });
    } else {
      Activate(scores, [](float h) { return fmaf(h, prefill::FastTanh(h), h); });
    }
    return false;
  }

  __device__ static void Finish(const Args& args, const Task& /*task*/, float (&factors)[2]) {
    factors[0] = factors[1] = args.pointwise.gain;
  }

 private:
  __device__ static HstuRule RuleOf(const Args& args, const Task& task) {
    return HstuRule::Of(args.pointwise.context, args.pointwise.reach, task.first_target);
  }

  __device__ static float GeluInner(float h) {
    constexpr float kLinear = 2 * gelu_detail::kSqrtTwoOverPi;
    constexpr float kCubic = 4 * kLinear * gelu_detail::kCubic;
    return h * fmaf(h * h, kCubic, kLinear);
  }

  template <int kCount, typename OfHalf>
  __device__ void Activate(float (&scores)[kCount], OfHalf of_half) const {
    const float half_scale = 0.5F * args_.p.scale;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = of_half(scores[i] * half_scale);
  }

  const Args& args_;
};

}  // namespace kernelserve::relatives
