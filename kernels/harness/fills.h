// More ways to fill a case's inputs, beside Random and Values.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve {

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

// Like Random, but several times as fast, for gigabytes: it picks from a pool of draws.
inline Fill Pooled(RandomFill fill) {
  constexpr int kDraws = 1 << 14;
  std::vector<float> pool(kDraws);
  for (int i = 0; i < kDraws; ++i) pool[i] = RandomValue(fill, i);
  return [pool = std::move(pool), seed = fill.seed](int64_t index) {
    return pool[RandomBits(seed, index) % kDraws];
  };
}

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

// For padding that must have no effect.
inline Fill NaNFrom(int64_t first, Fill fill) {
  return [first, fill = std::move(fill)](int64_t index) {
    return index >= first ? kNaN : fill(index);
  };
}

}  // namespace kernelserve
