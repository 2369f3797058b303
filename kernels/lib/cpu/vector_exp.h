// The exponential without a call or a table, so that a loop over it vectorises.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <numbers>

namespace kernelserve::vector_math {

// e^x as 2^n · e^r, where |r| is at most ln(2) / 2 and e^r is its Taylor series.
struct SplitExp {
  explicit SplitExp(float x) {
    constexpr float kRounder = 0x1.8p23F;    // Leaves a whole number in the lowest bits.
    constexpr float kLn2High = 0x1.62ep-1F;  // Short, so that its product with n is exact.
    constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
    const float rounded = x * std::numbers::log2e_v<float> + kRounder;
    const float whole = rounded - kRounder;
    const float r = x - whole * kLn2High - whole * kLn2Low;
#pragma GCC unroll 7
    for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
      series = series * r + term;
    }
    n = static_cast<int32_t>(std::bit_cast<uint32_t>(rounded) - std::bit_cast<uint32_t>(kRounder));
  }

  float series = 1.0F / 5040;
  int32_t n;
};

// For n from -126 to 127.
inline float PowerOfTwo(int32_t n) {
  return std::bit_cast<float>((static_cast<uint32_t>(n) + 127) << 23);
}

// Within about one unit in the last place, subnormal results included.
inline float Exp(float x) {
  const bool vanishes = x < -104;
  const SplitExp e(vanishes ? 0 : (x > 89 ? 89 : x));
  // In two steps, since 2^n may lie outside f32's range while the result does not.
  const int32_t half = e.n >> 1;
  return vanishes ? 0 : e.series * PowerOfTwo(half) * PowerOfTwo(e.n - half);
}

}  // namespace kernelserve::vector_math
