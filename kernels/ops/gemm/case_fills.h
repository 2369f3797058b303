// Inputs for the cases of matrix products.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <map>
#include <utility>

#include "kernels/harness/suite.h"

namespace kernelserve::gemm {

inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

// Whole numbers from `low` to `high`. Small ones sum exactly in f32 in any order, so a case with
// few outputs or an f32 output does not pass or fail by the luck of rounding.
inline Fill Integers(uint64_t seed, int64_t low, int64_t high) {
  return [=](int64_t index) {
    const auto choices = static_cast<uint64_t>(high - low + 1);
    return static_cast<double>(low + static_cast<int64_t>(RandomBits(seed, index) % choices));
  };
}

// Seeded choices, for cases of random shape.
class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}

  int64_t Between(int64_t low, int64_t high) {
    return static_cast<int64_t>(Integers(seed_, low, high)(throws_++));
  }
  bool OneIn(int64_t count) { return Between(1, count) == 1; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, std::ssize(choices) - 1)];
  }
  DType FloatDType() { return Pick({DType::kF32, DType::kF16, DType::kBF16}); }
  // From 0 to about `most`. Half are multiples of 8, which fast kernels take as they are.
  int64_t Size(int64_t most) {
    const int64_t size = Between(0, OneIn(3) ? 9 : most);
    return OneIn(2) ? RoundUp(size, 8) : size;
  }

 private:
  uint64_t seed_;
  int64_t throws_ = 0;
};

inline Fill Constant(double value) {
  return [value](int64_t /*index*/) { return value; };
}

// `fill`, but for the elements at the given indices.
inline Fill Except(Fill fill, std::map<int64_t, double> elements) {
  return [fill = std::move(fill), elements = std::move(elements)](int64_t index) {
    const auto found = elements.find(index);
    return found == elements.end() ? fill(index) : found->second;
  };
}

}  // namespace kernelserve::gemm
