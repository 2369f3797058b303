// What the backward pass knows of a query's softmax, for host and device code.
//
// The probabilities are usually exp(score - lse). But an f32 lse = max + ln(sum) rounds the sum
// away when the maximum is large, as under a mask of -1e9. For such a query the backward pass
// computes the maximum and the sum again, from the very scores that it goes on to use, and keeps
// them apart.
#pragma once

#include <cmath>

#include "kernels/core/arith.h"
#include "kernelserve/dtype.h"

namespace kernelserve::attention {

// A probability is exp(score - max) * inverse_sum, and delta is the sum of probability * dp. It has
// no initialisers, as it lies in shared memory.
struct RowStatistics {
  float max;
  float inverse_sum;
  float delta;
};

// Up to this size, the rounding of an f32 score or lse hardly shows in results of `dtype`.
KS_HOST_DEVICE constexpr float LargestSafeScore(DType dtype) {
  return dtype == DType::kF32 ? 32 : 512;
}

// An lse of -inf marks a query that sees no key, and so has no sum to lose.
KS_HOST_DEVICE inline bool LosesSum(float lse, DType dtype) {
  return lse != -INFINITY && fabsf(lse) > LargestSafeScore(dtype);
}

// Whether `lse` exceeds the one computed from this call's keys by more than rounding explains. It
// was then merged from calls on several parts of the keys, as in ring attention, and must stand.
KS_HOST_DEVICE inline bool CoversOtherKeys(float lse, float own_lse) {
  // The margin is 32 to 64 of f32's steps. Beyond 2^24 an f32 lse holds nothing of a sum.
  const float size = fabsf(lse);
  return size < 0x1p24F && lse - own_lse > size * 0x1p-18F;
}

}  // namespace kernelserve::attention
