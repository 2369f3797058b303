// Rounding f32 values to those that MXFP8 holds, without encoding them.
#pragma once

#include <bit>
#include <cmath>

#include "kernels/lib/mxfp8/format.h"

namespace kernelserve::mxfp8 {

// E4M3's steps stop shrinking below this.
inline constexpr float kLeastNormal = 0x1p-6F;

// Keeps three fraction bits of a value from 0 to 2^100, and fewer below `least_normal`.
KS_HOST_DEVICE inline float RoundMagnitude(float magnitude, float least_normal = kLeastNormal) {
  // Adding 2^20 times its leading power of two leaves an f32 no room for more.
  const float leading = std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) & 0x7f800000U);
  const float big = fmaxf(leading, least_normal) * 0x1p20F;
  return (magnitude + big) - big;
}

// The nearest value that a block with this scale holds.
KS_HOST_DEVICE inline float RoundToScale(float value, uint8_t scale) {
  const float element = value * InverseScale(scale);
  return copysignf(RoundMagnitude(fabsf(element)), element) * ScaleValue(scale);
}

}  // namespace kernelserve::mxfp8
