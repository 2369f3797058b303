#pragma once

#include <cstdint>
#include <initializer_list>

#include "kernels/harness/fills.h"

namespace kernelserve {

// Seeded choices, for cases of random shape.
class Rng {
 public:
  explicit Rng(uint64_t seed) : seed_(seed) {}

  int64_t Between(int64_t low, int64_t high) {
    return static_cast<int64_t>(Integers(seed_, low, high)(draws_++));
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
  int64_t draws_ = 0;
};

}  // namespace kernelserve
