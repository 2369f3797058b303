// Where the vectors of a cluster's tile lie; see plan.h. x and out have the same dtype and
// alignment, so one offset serves both.
#pragma once

#include "kernels/lib/reduce/all_reduce.cuh"
#include "kernels/lib/reduce/sm90/plan.h"
#include "kernels/lib/sm90/tma.cuh"

namespace kernelserve::reduction {

template <typename T>
inline constexpr int kPerVector = kVectorBytes / sizeof(T);

__device__ inline uint32_t TileIndex(const ClusterPlan& plan) {
  return blockIdx.x >> Log2(plan.cluster);
}

// Of a vector or an element. 16-bit values cannot afford 64-bit arithmetic for each vector.
struct Location {
  uint32_t offset;  // In elements, from the tile's origin.
  bool valid;
};

// A row, or with kSegmented a channel. A segment's vectors start at its first multiple of 16 bytes,
// and the elements before and after them are its edges.
template <typename T, bool kSegmented = false>
class ContiguousLayout {
 public:
  static constexpr int kColumns = 1;  // That one thread works on.

  __device__ ContiguousLayout(const ClusterPlan& plan, uint32_t index)
      : plan_(plan), index_(index) {}

  // The first element lies skew() after the origin, which is on a multiple of 16 bytes.
  __device__ int64_t origin() const { return int64_t{index_} * length() - skew(); }
  __device__ uint32_t skew() const { return index_ * length() % kWidth; }
  __device__ int first_column() const { return 0; }

  __device__ Location Locate(uint32_t vector) const {
    const uint32_t segment = SegmentOf(vector);
    const uint32_t offset =
        RoundUp(Start(segment), kWidth) + (vector - segment * plan_.tile.segment_vectors) * kWidth;
    return {offset, offset + kWidth <= Start(segment) + length()};
  }

  // Calls visit(offset) for this thread's share of the edge elements.
  template <typename Visit>
  __device__ void ForEachEdge(const Visit& visit) const {
    if (length() % kWidth == 0) return;
    // Each segment has kWidth candidates from its start, and as many from the end of its vectors.
    const uint32_t threads = plan_.config.threads;
#pragma unroll 1
    for (uint32_t i = sm90::ClusterRank() * threads + threadIdx.x;
         i < plan_.tile.segments * 2 * kWidth; i += plan_.cluster * threads) {
      const uint32_t start = Start(i / (2 * kWidth));
      const uint32_t end = start + length();
      const bool head = i % (2 * kWidth) < kWidth;
      const uint32_t offset = (head ? start : end - end % kWidth) + i % kWidth;
      if (offset < (head ? RoundUp(start, kWidth) : end)) visit(offset);
    }
  }

  // Asks L2 for this block's range of a later tile, a part for each warp. Clusters start in the
  // order of their tiles, so this keeps device memory busy while they merge, end and start.
  __device__ void PrefetchLaterTile(const T* x) const {
    const ContiguousLayout later(plan_, index_ + plan_.prefetch_distance);
    if (plan_.prefetch_distance == 0 || later.index_ >= plan_.tile.count) return;
    if (sm90::LaneIndex() != 0) return;
    const int part = plan_.block_vectors >> Log2(plan_.config.threads / sm90::kWarpSize);
    int vector = sm90::ClusterRank() * plan_.block_vectors + threadIdx.x / sm90::kWarpSize * part;
    const int end = min(vector + part, plan_.tile.vectors());
#pragma unroll 1
    while (vector < end) {
      const int next =
          min(static_cast<int>(SegmentOf(vector) + 1) * plan_.tile.segment_vectors, end);
      // Only a segment's last vector can be missing.
      const int count = next - vector - (later.Locate(next - 1).valid ? 0 : 1);
      if (count > 0)
        sm90::BulkPrefetch(x + later.origin() + later.Locate(vector).offset, count * kVectorBytes);
      vector = next;
    }
  }

 private:
  static constexpr uint32_t kWidth = kPerVector<T>;

  __device__ uint32_t length() const { return plan_.tile.segment_length; }
  __device__ uint32_t SegmentOf(uint32_t vector) const {
    return kSegmented ? __umulhi(vector, plan_.tile.magic) >> plan_.tile.magic_shift : 0;
  }
  __device__ uint32_t Start(uint32_t segment) const {
    return skew() + segment * plan_.tile.segment_stride;
  }

  const ClusterPlan& plan_;
  const uint32_t index_;
};

// A segment's vectors divide a warp, so all the vectors of a thread are in the same columns.
template <typename T>
class ColumnTileLayout {
 public:
  static constexpr int kColumns = kPerVector<T>;

  __device__ ColumnTileLayout(const ClusterPlan& plan, uint32_t index)
      : stride_(plan.tile.segment_stride),
        segment_shift_(Log2(plan.tile.segment_vectors)),
        first_column_(GroupLane(plan.tile.segment_vectors) * kColumns) {
    const uint32_t tiles_across = CeilDiv(stride_, plan.tile.segment_length);
    const uint32_t column = index % tiles_across * plan.tile.segment_length;
    origin_ = int64_t{index / tiles_across} * plan.tile.segments * stride_ + column;
    inside_ = column + first_column_ < stride_;
  }

  __device__ int64_t origin() const { return origin_; }
  __device__ int first_column() const { return first_column_; }

  __device__ Location Locate(uint32_t vector) const {
    return {(vector >> segment_shift_) * stride_ + first_column_, inside_};
  }

 private:
  const uint32_t stride_;
  const int segment_shift_;
  const int first_column_;
  int64_t origin_;
  bool inside_;  // The last tile across may be narrower than the others.
};

}  // namespace kernelserve::reduction
