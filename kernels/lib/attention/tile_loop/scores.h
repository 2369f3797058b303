// The arithmetic on one (query, key) pair, for host and device code.
#pragma once

#include <cmath>

#include "kernels/lib/activations.h"
#include "kernels/lib/attention/tile_loop/tasks.h"
#include "kernels/lib/mxfp8/round.h"

namespace kernelserve::attention::tile_loop {

// Every pass must round a score alike, so the compiler may not fuse this product with a later sum.
KS_HOST_DEVICE inline float RoundedProduct(float a, float b) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__) || defined(FP_FAST_FMAF)
  return fmaf(a, b, 0);
#else
  return a * b;
#endif
}

// What a pair adds to its pass: a probability or a gradient, or for kStatistics the score.
// `product` is q·k and `dp` is d_out·v. A pair that is not seen gives 0 or kHidden, whatever they
// hold.
template <typename Elements>
KS_HOST_DEVICE float ScoreTerm(const VariantParams& p, Pass pass, const Visibility& seen,
                               const Token& query, const Token& key, float product, float dp) {
  const float unseen = pass == Pass::kStatistics ? kHidden : 0;
  if (query.qk == kAbsent || key.qk == kAbsent) return unseen;
  if (!seen.Sees(p, query.position, key.position)) return unseen;
  const Params& base = p.base;
  float score = RoundedProduct(product, base.scale);
  float slope = base.scale;
  if (query.statistic == kAbsent) {
    const bool silu = p.activation == Activation::kSilu;
    if (SumsValues(pass)) return p.gain * (silu ? Silu(score) : GeluTanh(score));
    return dp * p.gain * slope * (silu ? SiluSlope(score) : GeluTanhSlope(score));
  }
  if (base.softcap > 0) {
    const float squashed = tanhf(score / base.softcap);
    score = RoundedProduct(base.softcap, squashed);
    slope *= 1 - squashed * squashed;
  }
  if (base.mask.present) {
    const float element = Elements::Load(base.mask.data, base.mask.dtype, query.mask + key.mask);
    if (!base.mask.additive && element == 0) return unseen;
    if (base.mask.additive) score += element;
  }
  if (pass == Pass::kStatistics) return score;
  // A subnormal probability changes nothing, and makes a CPU's next product many times slower.
  constexpr float kSmallestExponent = -80;
  const RowStatistics& softmax = query.softmax;
  if (softmax.max == kHidden || score - softmax.max < kSmallestExponent) return 0;
  const float probability = expf(score - softmax.max) * softmax.inverse_sum;
  if (SumsValues(pass)) return probability;
  // The mask is added after the scale and the cap.
  return probability * (dp - softmax.delta) * (pass == Pass::kMaskGradient ? 1 : slope);
}

// One query's softmax, gathered a tile of keys at a time.
class OnlineSoftmax {
 public:
  // Key j's score and dp are at [j * stride]. `dp` is null when delta is not wanted.
  KS_HOST_DEVICE void Add(const float* scores, const float* dp, int keys, int stride) {
    float max = max_;
    for (int j = 0; j < keys; ++j) max = fmaxf(max, scores[j * stride]);
    const float shift = SoftmaxShift(max);
    float sum = 0;
    float dp_sum = 0;
    for (int j = 0; j < keys; ++j) {
      if (scores[j * stride] == kHidden) continue;
      const float probability = expf(scores[j * stride] - shift);
      sum += probability;
      if (dp != nullptr) dp_sum += probability * dp[j * stride];
    }
    const float rescale = expf(max_ - shift);
    sum_ = sum_ * rescale + sum;
    dp_sum_ = dp_sum_ * rescale + dp_sum;
    max_ = max;
  }

  // Joins threads that each saw some of the keys. reduce(value, combine) goes over all of them.
  template <typename Reduce>
  KS_HOST_DEVICE void Merge(const Reduce& reduce) {
    const float max = reduce(max_, [](float a, float b) { return fmaxf(a, b); });
    const float rescale = expf(max_ - SoftmaxShift(max));
    const auto add = [](float a, float b) { return a + b; };
    sum_ = reduce(sum_ * rescale, add);
    dp_sum_ = reduce(dp_sum_ * rescale, add);
    max_ = max;
  }

  KS_HOST_DEVICE void Store(const VariantParams& p, int64_t offset) const {
    const float lse = max_ + logf(sum_);
    if (p.base.lse != nullptr) p.base.lse[offset] = lse;
    if (p.given_lse != nullptr && CoversOtherKeys(p.given_lse[offset], lse)) return;
    // A NaN among the scores is in the sum but not in the maximum.
    p.statistics[offset] = sum_ == 0 ? RowStatistics{kHidden, 0, 0}
                                     : RowStatistics{SoftmaxShift(max_), 1 / sum_, dp_sum_ / sum_};
  }

 private:
  float max_ = kHidden;
  float sum_ = 0;
  float dp_sum_ = 0;
};

// Rounds a block of up to 32 values, `stride` apart, to what MXFP8 holds with `ceil` scales.
KS_HOST_DEVICE inline void RoundToMxfp8(float* values, int count, int stride) {
  uint32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    const uint32_t bits = mxfp8::MagnitudeBits(values[i * stride]);
    largest = bits > largest ? bits : largest;
  }
  const uint8_t scale = mxfp8::ChooseScale(largest, true);
  for (int i = 0; i < count; ++i) {
    values[i * stride] = mxfp8::RoundToScale(values[i * stride], scale);
  }
}

}  // namespace kernelserve::attention::tile_loop
