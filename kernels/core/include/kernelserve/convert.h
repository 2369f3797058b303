// Conversions between element types on the host. Narrowing rounds to nearest even.
#pragma once

#include <bit>
#include <cstdint>

#include "kernelserve/dtype.h"

namespace kernelserve {

inline float BF16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t FloatToBF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) {
    // A NaN keeps its top payload bits, so that every bf16 pattern survives a round trip.
    const auto top = static_cast<uint16_t>(bits >> 16);
    return (top & 0x7f) != 0 ? top : static_cast<uint16_t>(top | 0x40);
  }
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1)) >> 16);
}

inline float F16ToFloat(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t shifted = uint32_t{bits & 0x7fffU} << 13;
  if ((bits & 0x7c00U) == 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | shifted);
  // Multiplying rebiases the exponent and normalises subnormals in one step.
  const float magnitude = std::bit_cast<float>(shifted) * 0x1p112F;
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(magnitude));
}

inline uint16_t FloatToF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000U;
  const uint32_t magnitude = bits & 0x7fffffffU;
  uint32_t half = 0;
  if (magnitude > 0x7f800000U) {
    half = 0x7e00U;
  } else if (magnitude >= 0x47800000U) {  // 65536 and up; rounding below carries 65520 to Inf.
    half = 0x7c00U;
  } else if (magnitude < 0x38800000U) {
    // Subnormal: at 0.5 an f32's last place is f16's smallest step, so the addition rounds.
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  } else {
    half = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1)) >> 13;
  }
  return static_cast<uint16_t>(sign | half);
}

float E4M3ToFloat(uint8_t bits);
// Saturates at +-448, as E4M3 has no Inf.
uint8_t FloatToE4M3(float value);
float E8M0ToFloat(uint8_t bits);

// One element of a dense array of any dtype. Stores to an integer type truncate and saturate.
double LoadElement(const void* data, DType dtype, int64_t index);
void StoreElement(void* data, DType dtype, int64_t index, double value);

// `count` elements, starting at element `first` of the typed array.
void ToFloats(const void* data, DType dtype, int64_t first, int64_t count, float* out);
void FromFloats(const float* values, int64_t count, void* data, DType dtype, int64_t first);

// `value` as it reads back after a store to `dtype`.
double RoundTo(DType dtype, double value);

}  // namespace kernelserve
