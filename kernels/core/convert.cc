#include "kernelserve/convert.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/core/e4m3.h"
#include "kernels/core/wide.h"

namespace kernelserve {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Through memcpy, because a file's bytes need not be aligned.
template <typename T>
T Read(const void* data, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <typename T>
void Write(void* data, int64_t index, T value) {
  std::memcpy(static_cast<char*>(data) + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

template <typename T>
T Saturate(double value) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(value)) return 0;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return value <= static_cast<double>(Limits::min()) ? Limits::min() : static_cast<T>(value);
}

// Rounds down to a power of two; only the exponent is kept.
uint8_t FloatToE8M0(float value) {
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 23);
}

}  // namespace

float E4M3ToFloat(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return kNaN;
  const int exponent = (bits >> 3) & 15;
  const int mantissa = bits & 7;
  const float magnitude = exponent == 0
                              ? std::ldexp(static_cast<float>(mantissa), -9)
                              : std::ldexp(static_cast<float>(8 + mantissa), exponent - 10);
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

uint8_t FloatToE4M3(float value) {
  if (std::isnan(value)) return std::signbit(value) ? 0xff : 0x7f;
  return NumberToE4M3(value);
}

float E8M0ToFloat(uint8_t bits) { return bits == 0xff ? kNaN : std::ldexp(1.0F, bits - 127); }

double LoadElement(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kF32:
      return Read<float>(data, index);
    case DType::kF16:
      return F16ToFloat(Read<uint16_t>(data, index));
    case DType::kBF16:
      return BF16ToFloat(Read<uint16_t>(data, index));
    case DType::kE4M3:
      return E4M3ToFloat(Read<uint8_t>(data, index));
    case DType::kE8M0:
      return E8M0ToFloat(Read<uint8_t>(data, index));
    case DType::kI32:
      return Read<int32_t>(data, index);
    case DType::kI64:
      return static_cast<double>(Read<int64_t>(data, index));
    case DType::kU8:
      return Read<uint8_t>(data, index);
    case DType::kBool:
      return Read<uint8_t>(data, index) != 0 ? 1 : 0;
  }
  return kNaN;
}

void StoreElement(void* data, DType dtype, int64_t index, double value) {
  const auto single = static_cast<float>(value);
  switch (dtype) {
    case DType::kF32:
      Write(data, index, single);
      break;
    case DType::kF16:
      Write(data, index, FloatToF16(single));
      break;
    case DType::kBF16:
      Write(data, index, FloatToBF16(single));
      break;
    case DType::kE4M3:
      Write(data, index, FloatToE4M3(single));
      break;
    case DType::kE8M0:
      Write(data, index, FloatToE8M0(single));
      break;
    case DType::kI32:
      Write(data, index, Saturate<int32_t>(value));
      break;
    case DType::kI64:
      Write(data, index, Saturate<int64_t>(value));
      break;
    case DType::kU8:
      Write(data, index, Saturate<uint8_t>(value));
      break;
    case DType::kBool:
      Write(data, index, static_cast<uint8_t>(value != 0));
      break;
  }
}

KS_WIDE void ToFloats(const void* data, DType dtype, int64_t first, int64_t count, float* out) {
  if (dtype == DType::kF32) {
    for (int64_t i = 0; i < count; ++i) out[i] = Read<float>(data, first + i);
  } else if (dtype == DType::kBF16) {
    for (int64_t i = 0; i < count; ++i) out[i] = BF16ToFloat(Read<uint16_t>(data, first + i));
  } else if (dtype == DType::kF16) {
    for (int64_t i = 0; i < count; ++i) out[i] = F16ToFloat(Read<uint16_t>(data, first + i));
  } else if (dtype == DType::kI32) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<float>(Read<int32_t>(data, first + i));
  } else if (dtype == DType::kU8) {
    for (int64_t i = 0; i < count; ++i) out[i] = Read<uint8_t>(data, first + i);
  } else if (dtype == DType::kBool) {
    for (int64_t i = 0; i < count; ++i) out[i] = Read<uint8_t>(data, first + i) != 0 ? 1 : 0;
  } else {
    for (int64_t i = 0; i < count; ++i) {
      out[i] = static_cast<float>(LoadElement(data, dtype, first + i));
    }
  }
}

KS_WIDE void FromFloats(const float* values, int64_t count, void* data, DType dtype,
                        int64_t first) {
  if (dtype == DType::kF32) {
    for (int64_t i = 0; i < count; ++i) Write(data, first + i, values[i]);
  } else if (dtype == DType::kBF16) {
    for (int64_t i = 0; i < count; ++i) Write(data, first + i, FloatToBF16(values[i]));
  } else if (dtype == DType::kF16) {
    for (int64_t i = 0; i < count; ++i) Write(data, first + i, FloatToF16(values[i]));
  } else {
    for (int64_t i = 0; i < count; ++i) StoreElement(data, dtype, first + i, values[i]);
  }
}

double RoundTo(DType dtype, double value) {
  int64_t storage = 0;
  StoreElement(&storage, dtype, 0, value);
  return LoadElement(&storage, dtype, 0);
}

}  // namespace kernelserve
