// The negative tail of silu and gelu, where 1 + tanh(u) cancels. The tanh instruction's error is
// small beside ordinary weights, but not in a block that has none.
#pragma once

#include <numbers>

#include "kernels/ops/attention/sm90/prefill_fragment.cuh"

namespace kernelserve::relatives {

// Whether the warp's block seems to have no ordinary weight, from two scores of each thread. A
// score of 0 is padding, or hidden.
template <int kCount>
__device__ inline bool InTail(const float (&scores)[kCount], float scale) {
  constexpr float kTailBegins = -2;
  const auto faint = [&](float score) { return score * scale < kTailBegins || score == 0; };
  return __all_sync(~0U, faint(scores[0]) && faint(scores[kCount - 1]));
}

// Without the cancellation, for two special-function instructions in place of one.
__device__ inline float OnePlusTanh(float u) {
  return sm90::FastReciprocal(0.5F +
                              sm90::FastExp2(fmaf(u, -2 * std::numbers::log2e_v<float>, -1)));
}

}  // namespace kernelserve::relatives
