// The two ways in which the core turns a tile of logits, in the exponent of 2, into probabilities.
#pragma once

#include <cfloat>

#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::triangle_attention {

using attention::fmha::RowOf;

// One thread's view of one row's mask in one tile of keys. Keys past the end count as visible:
// their bias is -inf.
struct MaskWord {
  static constexpr uint32_t kSomeHidden = 1;  // Among the thread's keys.
  static constexpr uint32_t kRowHidden = 2;   // All keys of all tiles.

  // Set if element i of an accumulator belongs to a visible key.
  __device__ static constexpr uint32_t Visible(int i) { return 0x8000U << (i % 2 * 16) >> (i / 4); }

  __device__ bool SomeHidden() const { return __any_sync(~0U, (bits & kSomeHidden) != 0); }

  // 0xffff in each half that stands for a visible key, among the keys 8*group to 8*group+7.
  __device__ uint32_t Halves(int group) const {
    uint32_t halves = 0;
    asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(halves) : "r"(bits << group));
    return halves;
  }

  uint32_t bits;
};

// Subtracts no maximum. bf16 has the range of f32, so this is as accurate as the usual way while a
// row's sum stays well inside that range; Trusts says whether it did.
//
// The special-function unit is the bottleneck, so half of the scores go around it. Their FMA
// gives the subnormal (logit + 127) * 2^-142, whose bits as a bf16 are 2^logit with a straight line
// between the powers of 2. A quadratic bends that line, which leaves an error of about one step of
// bf16.
struct UnshiftedSoftmax {
  static constexpr bool kMayFail = true;
  static constexpr bool kRescales = false;
  // Keeps the factor of that FMA from being a subnormal of few bits.
  static constexpr float kQueryFactor = 0x1p-20F;

  __device__ static bool Trusts(float sum) { return sum > 0x1p-60F && sum < 0x1p100F; }

  // Element i of the scores is to become score * Scale(i, scale) + Bias(i, bias).
  __device__ static float Scale(int i, float scale) {
    return scale * (IsBent(i / 2) ? kUnit / kQueryFactor : 1 / kQueryFactor);
  }
  __device__ static float Bias(int i, float bias) {
    return IsBent(i / 2) ? fmaf(bias, kUnit, 127 * kUnit) : bias;
  }

  template <typename T, bool kMasked, int kCount, int kOutputs>
  __device__ void Step(float (&logits)[kCount], MaskWord mask, uint32_t (&probs)[kCount / 8][4],
                       float (& /*out*/)[kOutputs]) {
    static_assert(std::is_same_v<T, gpu::BFloat16>);
    constexpr uint32_t kOnes = 0x3f803f80;
    const uint32_t hidden = (mask.bits & MaskWord::kRowHidden) != 0 ? kOnes : 0;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const uint32_t pair = IsBent(i) ? Bend(logits[2 * i], logits[2 * i + 1])
                                      : Exp2(logits[2 * i], logits[2 * i + 1]);
      // The mask fits between the exponentials, where a branch would keep steps from overlapping.
      const uint32_t visible = kMasked ? mask.Halves(i / 2) : ~0U;
      probs[i / 4][i % 4] = (pair & visible) | (hidden & ~visible);
    }
  }

 private:
  static constexpr float kUnit = 0x1p-142F;

  __device__ static constexpr bool IsBent(int pair) { return pair % 2 == 1; }

  // Truncating does as well as rounding, since the row's sum falls by as much on average.
  __device__ static uint32_t Exp2(float low, float high) {
    return __byte_perm(__float_as_uint(sm90::FastExp2(low)), __float_as_uint(sm90::FastExp2(high)),
                       0x7632);
  }

  __device__ static uint32_t Bend(float low, float high) {
    constexpr uint32_t kFractions = 0x007f007f;
    // In f16. As subnormals, the fractions f become f * (a + b * f), rounded to an integer. On
    // average the results are as much too low as the truncated ones.
    constexpr uint32_t kA = 0x393f393f;
    constexpr uint32_t kB = 0x79527952;
    // Saturating makes a logit below -127 a zero, and one above 128, or a NaN, a NaN.
    uint32_t line = 0;
    asm("cvt.pack.sat.s16.s32 %0, %1, %2;"
        : "=r"(line)
        : "r"(__float_as_uint(high)), "r"(__float_as_uint(low)));
    uint32_t bent = 0;
    asm("{ .reg .b32 slope; fma.rn.f16x2 slope, %1, %2, %3; mul.rn.f16x2 %0, slope, %1; }"
        : "=r"(bent)
        : "r"(line & kFractions), "r"(kB), "r"(kA));
    return (line & ~kFractions) | bent;
  }
};

// The online softmax, for any logits.
class ShiftedSoftmax {
 public:
  static constexpr bool kMayFail = false;
  static constexpr bool kRescales = true;
  static constexpr float kQueryFactor = 1;

  __device__ static float Scale(int /*i*/, float scale) { return scale; }
  __device__ static float Bias(int /*i*/, float bias) { return bias; }

  template <typename T, bool kMasked, int kCount, int kOutputs>
  __device__ void Step(float (&logits)[kCount], MaskWord mask, uint32_t (&probs)[kCount / 8][4],
                       float (&out)[kOutputs]) {
    // The shift follows the maximum only when that has grown by this much, which f16 can hold.
    constexpr float kSlack = 8;
    if (mask.SomeHidden()) {
      const float hidden = (mask.bits & MaskWord::kRowHidden) != 0 ? 0 : -INFINITY;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if ((mask.bits & MaskWord::Visible(i)) == 0) logits[i] = hidden;
      }
    }
    float top[2] = {logits[0], logits[2]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) top[RowOf(i)] = fmaxf(top[RowOf(i)], logits[i]);
    if (__any_sync(~0U, fmaxf(top[0] - shift_[0], top[1] - shift_[1]) > kSlack)) {
      float factors[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float shift = fmaxf(shift_[r], attention::fmha::QuadMax(top[r]));
        factors[r] = sm90::FastExp2(shift_[r] - shift);
        shift_[r] = shift;
      }
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) out[i] *= factors[RowOf(i)];
      sm90::KeepInRegisters(out);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) logits[i] = sm90::FastExp2(logits[i] - shift_[RowOf(i)]);
#pragma unroll
    for (int step = 0; step < kCount / 8; ++step) sm90::PackFragment<T>(probs[step], logits, step);
  }

 private:
  float shift_[2] = {-FLT_MAX, -FLT_MAX};
};

}  // namespace kernelserve::triangle_attention
