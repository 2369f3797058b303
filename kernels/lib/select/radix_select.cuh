// Finds where the greatest keys of a row end, by their number or their weight, without sorting
// them.
#pragma once

#include "kernels/lib/select/block.cuh"

namespace kernelserve::selection {

struct One {};  // The weight of a key that is only counted.

// Sums of 64 bits in shared memory, where only atomics of 32 bits are fast. They are integers, so
// the order in which threads arrive has no effect.
template <int kBins>
struct Histogram {
  unsigned low[kBins];
  unsigned high[kBins];

  __device__ void Clear() {
    for (int bin = Thread(); bin < kBins; bin += kThreads) low[bin] = high[bin] = 0;
  }
  __device__ void Add(int bin, unsigned weight) {
    if (atomicAdd(&low[bin], weight) > ~weight) atomicAdd(&high[bin], 1U);
  }
  __device__ void Add(int bin, One /*weight*/) { atomicAdd(&low[bin], 1U); }
  __device__ uint64_t operator[](int bin) const { return uint64_t{high[bin]} << 32 | low[bin]; }
};

__device__ inline int BitWidth(uint64_t value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(static_cast<long long>(value));
#else
  return 64 - __builtin_clzll(value);
#endif
}

// Goes down the keys that are at least `low`, and returns the one at which their weights reach
// `target`. If they never do, no such key is below the result. for_each(visit) must call
// visit(key) with this thread's share of the keys, which are distinct. Every thread must call.
//
// Each round sorts the remaining keys into 256 bins, and keeps one bin. The bins span only those
// keys, so bits that they all share cost nothing, and most rows take two or three rounds.
template <typename ForEach, typename Weigh>
__device__ uint64_t RadixSelect(const ForEach& for_each, uint64_t low, uint64_t target,
                                const Weigh& weigh) {
  constexpr int kDigitBits = 8;
  static_assert(1 << kDigitBits == kThreads);
  __shared__ Histogram<kThreads> weights;
  __shared__ int chosen;
  __shared__ uint64_t passed;  // The weight of the bins before the chosen one.
  uint64_t high = ~uint64_t{0};
#pragma unroll 1
  while (true) {
    weights.Clear();
    uint64_t extremes[2] = {};  // The greatest key, and the complement of the least.
    for_each([&](uint64_t key) {
      if (key < low || key > high) return;
      extremes[0] = Greater()(extremes[0], key);
      extremes[1] = Greater()(extremes[1], ~key);
    });
    BlockReduceEach(extremes, Greater());
    if (extremes[0] == 0) return low;
    high = extremes[0];
    low = ~extremes[1];
    if (low == high) return low;

    const int shift = max(BitWidth(high - low) - kDigitBits, 0);
    for_each([&](uint64_t key) {
      if (key >= low && key <= high)
        weights.Add(static_cast<int>((high - key) >> shift), weigh(key));
    });
    __syncthreads();
    const uint64_t own = weights[Thread()];
    const Prefix prefix = BlockPrefix(own);
    if (target == 0 || target > prefix.total) return low;
    if (prefix.before < target && target <= prefix.before + own) {
      chosen = Thread();
      passed = prefix.before;
    }
    __syncthreads();
    target -= passed;
    high -= static_cast<uint64_t>(chosen) << shift;
    const uint64_t width = (uint64_t{1} << shift) - 1;
    if (high - low > width) low = high - width;
  }
}

// The same for the `count` greatest keys.
template <typename ForEach>
__device__ uint64_t RadixSelect(const ForEach& for_each, uint64_t count) {
  return RadixSelect(for_each, 1, count, [](uint64_t) { return One(); });
}

}  // namespace kernelserve::selection
