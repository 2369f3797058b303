// silu and gelu_tanh, as a score function of attention's main loop.
#pragma once

#include "kernels/lib/activations.h"
#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/attention/hstu_mask.h"
#include "kernels/lib/sm90/attention/prefill_masks.cuh"

namespace kernelserve::attention::fmha::prefill {

// Both activations are h + h·tanh(u), where h is half the score: one special-function instruction
// for each pair, as in a softmax. Both are 0 at 0, so that is the score of a hidden key.
class PointwiseScores {
 public:
  __device__ explicit PointwiseScores(const Args& args) : args_(args) {}

  __device__ static Range KeysFor(const Args& args, const Sequence& s, const Task& task) {
    const int end = task.first_query + task.rows;
    if (!args.pointwise.hstu_mask) return VisibleKeys(args.p, s, task.first_query, end - 1);
    // The first query sees furthest back, and only a contextual one sees ahead.
    const Ranges first = MaskOf(args, task).KeysOf(task.first_query);
    const int64_t begin = Clamp(first.begin, 0, s.keys);
    return {begin, Clamp(max(first.end, end), begin, s.keys)};
  }

  __device__ static KeyRange UnmaskedKeys(const Args& args, const Task& task, int first_row) {
    if (!args.pointwise.hstu_mask) return KeyRange::InWindow(task, first_row);
    const HstuMask hstu = MaskOf(args, task);
    const int first = task.first_query + first_row;
    return {hstu.KeysOf(first + kWarpgroupRows - 1).begin - task.skipped_keys,
            min(min(first, hstu.first_target) - task.skipped_keys, task.keys)};
  }

  template <typename T, int kCount>
  __device__ static void ScaleAndMask(float (&scores)[kCount], const Args& args, const Task& task,
                                      int key, int first_row) {
    if (UnmaskedKeys(args, task, first_row).Covers(key, 2 * kCount)) return;
    if (!args.pointwise.hstu_mask) return HideOutsideWindow(scores, task, key, 0);
    Ranges seen[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      seen[r] = MaskOf(args, task)
                    .KeysOf(task.first_query + ThreadRow(r))
                    .From(task.skipped_keys + key + ThreadColumn());
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!seen[RowOf(i)].Contains(ColumnOf(i))) scores[i] = 0;
    }
  }

  __device__ static void Begin(const Args& /*args*/, const Task& /*task*/) {}

  template <int kCount>
  __device__ bool ToProbabilities(float (&scores)[kCount], float (& /*factors*/)[2]) const {
    const bool gelu = args_.pointwise.gelu;
    if (InTail(scores, args_.p.scale)) {
      Activate(scores, [&](float h) { return h * OnePlusTanh(gelu ? GeluInner(h) : h); });
    } else if (gelu) {
      Activate(scores, [](float h) { return fmaf(h, FastTanh(GeluInner(h)), h); });
    } else {
      Activate(scores, [](float h) { return fmaf(h, FastTanh(h), h); });
    }
    return false;
  }

  __device__ static void Finalize(const Args& args, const Task& /*task*/, float (&factors)[2]) {
    factors[0] = factors[1] = args.pointwise.gain;
  }

 private:
  __device__ static HstuMask MaskOf(const Args& args, const Task& task) {
    return HstuMask::Of(args.pointwise.context, args.pointwise.max_attn_len, task.first_target);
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

}  // namespace kernelserve::attention::fmha::prefill
