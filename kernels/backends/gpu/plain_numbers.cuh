// Narrow floating types without a vendor's headers, for HIP, whose headers differ from release to
// release, and for the emulator. Include elements.cuh instead.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/core/e4m3.h"

#ifdef KS_EMULATOR
#include "kernelserve/convert.h"
#endif

namespace kernelserve::gpu {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

#ifdef KS_EMULATOR
inline float ToFloat(Half value) { return F16ToFloat(value.bits); }
inline Half ToHalf(float value) { return {FloatToF16(value)}; }
#else
__device__ inline float ToFloat(Half value) { return std::bit_cast<_Float16>(value.bits); }
__device__ inline Half ToHalf(float value) {
  return {std::bit_cast<uint16_t>(static_cast<_Float16>(value))};
}
#endif

__device__ inline float ToFloat(float value) { return value; }
__device__ inline float ToFloat(BFloat16 value) {
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
}

template <typename T>
__device__ inline T FromFloat(float value) {
  if constexpr (std::is_same_v<T, Half>) {
    return ToHalf(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t nearest_even = (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
    return {static_cast<uint16_t>(__builtin_isnan(value) ? 0x7fffU : nearest_even)};
  } else {
    return value;
  }
}

// Two 16-bit values in one register, `low` first in memory.
template <typename T>
__device__ inline uint32_t Pack2(float low, float high) {
  return FromFloat<T>(low).bits | uint32_t{FromFloat<T>(high).bits} << 16;
}

template <typename T>
__device__ inline float2 Unpack2(uint32_t pair) {
  return {ToFloat(T{static_cast<uint16_t>(pair)}), ToFloat(T{static_cast<uint16_t>(pair >> 16)})};
}

// Two E4M3 values, `low` first in memory. Saturates, and gives 0x7f for a NaN. Not gfx942's own
// conversion, whose FP8 has another bias.
__device__ inline uint16_t PackE4M3(float low, float high) {
  const auto encode = [](float value) -> uint32_t {
    return __builtin_isnan(value) ? 0x7f : NumberToE4M3(value);
  };
  return static_cast<uint16_t>(encode(low) | encode(high) << 8);
}

__device__ inline float2 UnpackE4M3(uint16_t pair) {
  // Moved into an f16's fields, the bits stand for the value over 2^8, subnormals included.
  const auto decode = [](uint32_t bits) {
    const uint32_t half = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    return ToFloat(Half{static_cast<uint16_t>(half)}) * 0x1p8F;
  };
  return {decode(pair), decode(pair >> 8)};
}

}  // namespace kernelserve::gpu
