// The negative tail of silu and gelu, where 1 + tanh(u) cancels. The tanh instruction's error is
// small beside ordinary activations, but not in a tile that has none.
#pragma once

#include <numbers>

#include "kernels/lib/sm90/attention/fragment.cuh"

namespace kernelserve::attention::hopper {

// Whether the warp's tile seems to have no ordinary activation, from two scores of each thread. A
// score of 0 is padding, or hidden.
template <int kCount>
__device__ inline bool InTail(const float (&scores)[kCount], float scale) {
  constexpr float kTailBegins = -2;
  const auto faint = [&](float score) { return score * scale < kTailBegins || score == 0; };
  return __all_sync(~0U, faint(scores[0]) && faint(scores[kCount - 1]));
}

// This avoids the cancellation, and takes two special-function instructions in place of one.
__device__ inline float OnePlusTanh(float u) {
  return sm90::FastReciprocal(0.5F +
                              sm90::FastExp2(fmaf(u, -2 * std::numbers::log2e_v<float>, -1)));
}

}  // namespace kernelserve::attention::hopper
