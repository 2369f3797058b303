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

// 2^x to 1e-4, without the special-function unit. It stops at 2^-125 and at 2^127, and gives a huge
// value for NaN.
__device__ inline float PolynomialExp2(float x) {
  constexpr float kRounder = 0x1.8p23F;
  asm("max.NaN.f32 %0, %0, -125.0; min.NaN.f32 %0, %0, 127.0;" : "+f"(x));
  const float whole = x + kRounder;
  const float part = x - (whole - kRounder);
  const float power = fmaf(fmaf(fmaf(0.0550089F, part, 0.242211F), part, 0.693283F), part, 1);
  return __uint_as_float(__float_as_uint(power) + (__float_as_uint(whole) << 23));
}

// Subtracts no maximum. bf16 has the range of f32, so this is as accurate as the usual way while a
// row's sum stays well inside that range; Trusts says whether it did. A polynomial takes
// kPolynomials of a thread's exponentials in each tile.
template <int kPolynomials, bool kBranches>
struct UnshiftedSoftmax {
  static constexpr bool kMayFail = true;

  __device__ static bool Trusts(float sum) { return sum > 0x1p-60F && sum < 0x1p100F; }

  template <typename T, int kCount, int kOutputs>
  __device__ void Step(float (&logits)[kCount], MaskWord mask, uint32_t (&probs)[kCount / 8][4],
                       float (& /*out*/)[kOutputs]) {
    static_assert(std::is_same_v<T, gpu::BFloat16>);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      logits[i] = i < kCount - kPolynomials ? sm90::FastExp2(logits[i]) : PolynomialExp2(logits[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      // Truncating does as well as rounding, since the row's sum falls by as much on average.
      probs[i / 4][i % 4] =
          __byte_perm(__float_as_uint(logits[2 * i]), __float_as_uint(logits[2 * i + 1]), 0x7632);
    }
    if (kBranches && !mask.SomeHidden()) return;
    const uint32_t hidden = (mask.bits & MaskWord::kRowHidden) != 0 ? 0x3f803f80 : 0;  // Ones.
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const uint32_t visible = mask.Halves(i / 2);
      uint32_t& pair = probs[i / 4][i % 4];
      pair = (pair & visible) | (hidden & ~visible);
    }
  }
};

// The online softmax, for any logits.
class ShiftedSoftmax {
 public:
  static constexpr bool kMayFail = false;

  template <typename T, int kCount, int kOutputs>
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
