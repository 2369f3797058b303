// Where the chunks of a cluster's set lie. x and the map have the same dtype and alignment, so one
// index serves both.
#pragma once

#include "kernels/lib/sm90/tma.cuh"
#include "kernels/ops/reduction/sm90/split.h"
#include "kernels/ops/reduction/team.cuh"

namespace kernelserve::reduction::clustered {

template <typename T>
inline constexpr int kPerChunk = kChunkBytes / sizeof(T);

__device__ inline int Log2(int power_of_two) { return __ffs(power_of_two) - 1; }

// Of a chunk, or of one element. 16-bit values cannot afford 64-bit arithmetic for each chunk.
struct Spot {
  uint32_t offset;  // In elements, from the set's origin.
  bool exists;
};

// The dense lines of one group. A line's chunks start at its first multiple of 16 bytes, and the
// elements before and after them are loose. Without kSeveral, a group is one line.
template <typename T, bool kSeveral>
class Lines {
 public:
  static constexpr int kColumns = 1;  // That one thread works on.

  __device__ Lines(const Job& job, const Split& split, uint32_t set)
      : job_(job), split_(split), group_(set) {}

  __device__ int64_t group() const { return group_; }
  // The first element lies skew() after the origin, which is on a multiple of 16 bytes.
  __device__ int64_t origin() const { return group() * length() - skew(); }
  __device__ uint32_t skew() const { return group_ * length() % kStep; }
  __device__ int own_column() const { return 0; }

  __device__ Spot Locate(uint32_t chunk) const {
    const uint32_t line = LineOf(chunk);
    const uint32_t offset = RoundUp(Start(line), kStep) + (chunk - line * split_.across) * kStep;
    return {offset, offset + kStep <= Start(line) + length()};
  }

  // Calls visit(spot) for this thread's loose elements, when it is number `thread` of `threads`.
  template <typename Visit>
  __device__ void ForLoose(uint32_t thread, uint32_t threads, const Visit& visit) const {
    if (length() % kStep == 0) return;
    // Each line has kStep candidates from its start, and as many from the end of its chunks.
#pragma unroll 1
    for (uint32_t i = thread; i < split_.lines * 2 * kStep; i += threads) {
      const uint32_t start = Start(i / (2 * kStep));
      const uint32_t end = start + length();
      const bool head = i % (2 * kStep) < kStep;
      const uint32_t offset = (head ? start : end - end % kStep) + i % kStep;
      if (offset < (head ? RoundUp(start, kStep) : end)) visit(Spot{offset, true});
    }
  }

  // Asks L2 for the chunks of the share from `first`: a run for each warp, cut where lines end.
  __device__ void Prefetch(const T* x, int first) const {
    if (sm90::LaneIndex() != 0) return;
    const int run = split_.share >> Log2(split_.threads / sm90::kWarpSize);
    int chunk = first + static_cast<int>(threadIdx.x) / sm90::kWarpSize * run;
    const int end = min(chunk + run, split_.chunks());
#pragma unroll 1
    while (chunk < end) {
      const int next = min(static_cast<int>(LineOf(chunk) + 1) * split_.across, end);
      // Only a line's last chunk can be missing.
      const int count = next - chunk - (Locate(next - 1).exists ? 0 : 1);
      if (count > 0) sm90::BulkPrefetch(x + origin() + Locate(chunk).offset, count * kChunkBytes);
      chunk = next;
    }
  }

 private:
  static constexpr uint32_t kStep = kPerChunk<T>;

  __device__ uint32_t length() const { return static_cast<uint32_t>(job_.view.length); }
  __device__ uint32_t LineOf(uint32_t chunk) const {
    return kSeveral ? __umulhi(chunk, split_.reciprocal) >> split_.shift : 0;
  }
  __device__ uint32_t Start(uint32_t line) const { return skew() + line * split_.stride; }

  const Job& job_;
  const Split& split_;
  const uint32_t group_;
};

template <typename T>
using Row = Lines<T, false>;
template <typename T>
using Channel = Lines<T, true>;

// Neighbouring columns, row after row. A row's chunks divide a warp, so all the chunks of a thread
// are in the same columns.
template <typename T>
class Strip {
 public:
  static constexpr int kColumns = kPerChunk<T>;

  __device__ Strip(const Job& job, const Split& split, uint32_t set)
      : stride_(split.stride),
        row_shift_(Log2(split.across)),
        own_column_((static_cast<int>(threadIdx.x) & (split.across - 1)) * kColumns) {
    const auto width = static_cast<uint32_t>(split.columns);
    const uint32_t strips = CeilDiv(stride_, width);
    const uint32_t column = set % strips * width;
    origin_ = set / strips * job.view.length * job.view.inner + column;
    inside_ = column + own_column_ < stride_;
  }

  __device__ int64_t origin() const { return origin_; }
  __device__ int own_column() const { return own_column_; }

  __device__ Spot Locate(uint32_t chunk) const {
    return {(chunk >> row_shift_) * stride_ + own_column_, inside_};
  }

 private:
  const uint32_t stride_;
  const int row_shift_;
  const int own_column_;
  int64_t origin_;
  bool inside_;  // A slab's last strip may be narrower than the others.
};

}  // namespace kernelserve::reduction::clustered
