// The greatest key of each row. One launch splits the rows among warps, so that a few long rows
// fill the device, and whichever kernel follows merges the splits.
#pragma once

#include "kernels/lib/select/block.cuh"
#include "kernels/lib/select/rank_key.h"

namespace kernelserve::selection {

// The greatest of the values that one thread meets, in the order of their positions.
struct RunningMax {
  int position;  // Starts as the split's first, which wins if all are -inf.
  float value = -INFINITY;

  __device__ void Meet(float next, int at) {
    const bool wins = !(next <= value) && !isnan(value);
    value = wins ? next : value;
    position = wins ? at : position;
  }
  __device__ uint64_t key() const { return RankKey(value, position); }
};

struct RowSplits {
  int64_t length = 0;
  int64_t span = 0;  // Of each split.
  int count = 0;

  // Enough to make about `wanted` over all the rows, each a multiple of `step` long.
  static RowSplits Of(int64_t rows, int64_t length, int64_t step, int64_t wanted) {
    const int64_t most = CeilDiv(wanted, std::max<int64_t>(rows, 1));
    const int64_t span = RoundUp(CeilDiv(length, most), step);
    return {length, span, static_cast<int>(CeilDiv(length, span))};
  }
};

// Where each split's result goes: its key, or else its index, for rows of one split.
struct SplitResults {
  uint64_t* keys = nullptr;  // [rows, splits]
  void* indices = nullptr;
  DType index_dtype = DType::kI64;

  __device__ void Store(int64_t position, uint64_t key) const {
    if (keys == nullptr) return StoreIndex(indices, index_dtype, position, key);
    keys[position] = key;
  }
};

struct RowMax {
  const void* x = nullptr;
  DType dtype = DType::kF32;
  int64_t first_row = 0;
  int64_t rows = 0;
  RowSplits splits;  // From RowMaxSplits.
  SplitResults results;
  // The launch also clears these words, which spares the kernels after it a memset.
  uint64_t* zeros = nullptr;
  int64_t zero_count = 0;
};

RowSplits RowMaxSplits(int64_t rows, int64_t length);
Status LaunchRowMax(const RowMax& work, bool pdl, Stream* stream);

// Every lane of a warp must call, and each gets the greatest of one row's keys, or else the
// one that `pick` prefers to all others, and to `best`.
template <typename Pick = Greater>
__device__ uint64_t MergeSplits(const uint64_t* keys, int splits, uint64_t best = 0,
                                Pick pick = {}) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (int first = Thread() % kLanes; first < splits; first += kInFlight * kLanes) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      best = pick(best, keys[min(first + i * kLanes, splits - 1)]);
    }
  }
  return gpu::LaneReduce<kLanes>(best, pick);
}

}  // namespace kernelserve::selection
