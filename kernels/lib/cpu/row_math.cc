// Plain loops, which the compiler vectorises under this file's own flags in kernels/CMakeLists.txt.
#include "kernels/lib/cpu/row_math.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "kernelserve/convert.h"

// One copy for each generation, of which the loader picks one. It does so before ThreadSanitizer
// has started, and clang's copies cannot be called from other files.
#if defined(__x86_64__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
#define KS_WIDE [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#else
#define KS_WIDE
#endif

namespace kernelserve::row_math {
namespace {

constexpr float kLeastExponent = -80;

// e^x for x up to 0, within two units in the last place, and 0 below kLeastExponent. NaN stays NaN.
// It is 2^n · e^r, where |r| is at most ln(2) / 2 and e^r is its Taylor series.
inline float ExpOfNegative(float x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // Leaves n's biased exponent in the lowest bits.
  constexpr float kLn2High = 0x1.62ep-1F;      // Short, so that its product with n is exact.
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const float rounded = x * std::numbers::log2e_v<float> + kRounder;
  const float n = rounded - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = series * r + term;
  }
  const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(rounded) << 23);
  return x < kLeastExponent ? 0 : series * power;
}

template <typename From, typename To, typename Convert>
void ConvertEach(const From* from, size_t count, To* to, Convert convert) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) to[i] = convert(from[i]);
}

// row[i] = update(row[i], i).
template <typename Update>
void UpdateEach(Row row, Update update) {
#pragma omp simd
  for (size_t i = 0; i < row.size(); ++i) row[i] = update(row[i], i);
}

}  // namespace

KS_WIDE void Load(const void* data, DType dtype, int64_t first, Row row) {
  if (dtype == DType::kF32) {
    std::copy_n(static_cast<const float*>(data) + first, row.size(), row.data());
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(data) + first;
  if (dtype == DType::kF16) {
    ConvertEach(from, row.size(), row.data(), [](uint16_t bits) { return F16ToFloat(bits); });
  } else {
    ConvertEach(from, row.size(), row.data(), [](uint16_t bits) { return BF16ToFloat(bits); });
  }
}

KS_WIDE void Store(std::span<const float> row, void* data, DType dtype, int64_t first) {
  if (dtype == DType::kF32) {
    std::copy_n(row.data(), row.size(), static_cast<float*>(data) + first);
    return;
  }
  uint16_t* to = static_cast<uint16_t*>(data) + first;
  if (dtype == DType::kF16) {
    ConvertEach(row.data(), row.size(), to, [](float value) { return FloatToF16(value); });
  } else {
    ConvertEach(row.data(), row.size(), to, [](float value) { return FloatToBF16(value); });
  }
}

KS_WIDE void Affine(Row row, float scale, float offset) {
  UpdateEach(row, [=](float x, size_t /*i*/) { return x * scale + offset; });
}

KS_WIDE void Add(Row row, const float* other, float weight) {
  UpdateEach(row, [=](float x, size_t i) { return x + weight * other[i]; });
}

KS_WIDE void AddSquares(Row row, const float* other) {
  UpdateEach(row, [=](float x, size_t i) { return x + other[i] * other[i]; });
}

KS_WIDE void MultiplyBy(Row row, const float* other) {
  UpdateEach(row, [=](float x, size_t i) { return x * other[i]; });
}

KS_WIDE void Sigmoid(Row row) {
  UpdateEach(row, [](float x, size_t /*i*/) {
    const float small = ExpOfNegative(-std::abs(x));
    return (x < 0 ? small : 1) / (1 + small);
  });
}

KS_WIDE double Center(Row row) {
  const auto width = static_cast<double>(row.size());
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < row.size(); ++i) sum += row[i];
  const auto mean = static_cast<float>(sum / width);
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (size_t i = 0; i < row.size(); ++i) {
    row[i] -= mean;
    squares += double{row[i]} * row[i];
  }
  return squares / width;
}

KS_WIDE float Max(Row row, float floor) {
#pragma omp simd reduction(max : floor)
  for (size_t i = 0; i < row.size(); ++i) floor = row[i] > floor ? row[i] : floor;
  return floor;
}

KS_WIDE float ExpAndSum(Row row, float shift) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < row.size(); ++i) {
    row[i] = ExpOfNegative(row[i] - shift);
    sum += row[i];
  }
  return sum;
}

}  // namespace kernelserve::row_math
