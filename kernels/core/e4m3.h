// Rounding to E4M3, for host and device code.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/core/arith.h"

namespace kernelserve {

// To nearest even. Saturates at +-448. The value must not be a NaN.
KS_HOST_DEVICE inline uint8_t NumberToE4M3(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 24 & 0x80;
  const float magnitude = fabsf(value) < 448 ? fabsf(value) : 448;
  // f32's own step at 2^14 is that of the subnormal codes, so adding it does their rounding.
  const uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 15;
  // Codes are consecutive in value, so a mantissa that rounds up carries by itself.
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (127 - 7) * 8;
  return static_cast<uint8_t>(sign | (magnitude < 0x1p-6F ? subnormal : normal));
}

}  // namespace kernelserve
