// The arithmetic on one (query, key) pair, for host and device code.
#pragma once

#include <cmath>

#include "kernels/lib/activations.h"
#include "kernels/ops/attention_relatives/sweep.h"

namespace kernelserve::relatives {

using attention::kHidden;
using attention::SoftmaxShift;

// Every sweep must round a score alike, so the compiler may not fuse this product with a later sum.
KS_HOST_DEVICE inline float RoundedProduct(float a, float b) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__) || defined(FP_FAST_FMAF)
  return fmaf(a, b, 0);
#else
  return a * b;
#endif
}

// What a pair adds to its sweep: a weight or a gradient, or for kStatistics the score. `product` is
// q·k and `paired` is d_out·v. A pair that is not seen gives 0 or kHidden, whatever they hold.
template <typename Elements>
KS_HOST_DEVICE float PairTerm(const Params& p, Sweep sweep, const Visibility& seen,
                              const Line& query, const Line& key, float product, float paired) {
  const float unseen = sweep == Sweep::kStatistics ? kHidden : 0;
  if (query.scored == kAbsent || key.scored == kAbsent) return unseen;
  if (!seen.Sees(p, query.position, key.position)) return unseen;
  const attention::Params& base = p.base;
  float score = RoundedProduct(product, base.scale);
  float slope = base.scale;
  if (query.statistic == kAbsent) {
    if (!SumsValues(sweep)) return paired * p.gain * slope * SiluSlope(score);
    return p.gain * (p.activation == Activation::kSilu ? Silu(score) : GeluTanh(score));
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
  if (sweep == Sweep::kStatistics) return score;
  // A subnormal weight changes nothing, and makes a CPU's next product many times slower.
  constexpr float kSmallestExponent = -80;
  const RowStatistics& softmax = query.softmax;
  if (softmax.max == kHidden || score - softmax.max < kSmallestExponent) return 0;
  const float weight = expf(score - softmax.max) * softmax.inverse_sum;
  return SumsValues(sweep) ? weight : weight * (paired - softmax.delta) * slope;
}

// One query's softmax, gathered a tile of keys at a time.
class RunningSoftmax {
 public:
  // Key j's score and dp are at [j * stride]. `paired` is null when delta is not wanted.
  KS_HOST_DEVICE void Add(const float* scores, const float* paired, int keys, int stride) {
    float max = max_;
    for (int j = 0; j < keys; ++j) max = fmaxf(max, scores[j * stride]);
    const float shift = SoftmaxShift(max);
    float sum = 0;
    float weighted = 0;
    for (int j = 0; j < keys; ++j) {
      if (scores[j * stride] == kHidden) continue;
      const float weight = expf(scores[j * stride] - shift);
      sum += weight;
      if (paired != nullptr) weighted += weight * paired[j * stride];
    }
    const float decay = expf(max_ - shift);
    sum_ = sum_ * decay + sum;
    weighted_ = weighted_ * decay + weighted;
    max_ = max;
  }

  KS_HOST_DEVICE void Store(const Params& p, int64_t offset) const {
    const float lse = max_ + logf(sum_);
    if (p.base.lse != nullptr) p.base.lse[offset] = lse;
    if (p.given_lse != nullptr && CoversOtherKeys(p.given_lse[offset], lse)) return;
    // A NaN among the scores is in the sum but not in the maximum.
    p.statistics[offset] = sum_ == 0
                               ? RowStatistics{kHidden, 0, 0}
                               : RowStatistics{SoftmaxShift(max_), 1 / sum_, weighted_ / sum_};
  }

 private:
  float max_ = kHidden;
  float sum_ = 0;
  float weighted_ = 0;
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
    const float element = values[i * stride] * mxfp8::InverseScale(scale);
    // Adding 2^20 times its leading power of two leaves an f32 with E4M3's three fraction bits.
    // E4M3's steps stop shrinking at 2^-6.
    const float leading = std::bit_cast<float>(mxfp8::MagnitudeBits(element) & 0x7f800000U);
    const float big = fmaxf(leading, 0x1p-6F) * 0x1p20F;
    const float rounded = copysignf((fabsf(element) + big) - big, element);
    values[i * stride] = rounded * mxfp8::ScaleValue(scale);
  }
}

}  // namespace kernelserve::relatives
