// A cluster's tile (see plan.h): where its vectors lie, how a block takes its range of them through
// shared memory, and how the cluster merges its threads' states. x and out have the same dtype and
// alignment, so one offset serves both.
#pragma once

#include "kernels/lib/reduce/all_reduce.cuh"
#include "kernels/lib/reduce/sm90/plan.h"
#include "kernels/lib/sm90/copy_async.cuh"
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

using RawVector = gpu::Vector<uint32_t>;

// The first kPerVector<T> values of the result are the vector's.
template <typename T>
__device__ Pack DecodeVector(const RawVector& vector) {
  const auto [a, b, c, d] = vector.values;
  return gpu::DecodePack({{a, b, c, d}}, gpu::kDTypeOf<T>);
}

template <Cache kCache, typename T>
__device__ void StoreVector(T* at, const Pack& pack) {
  const auto word = [&](int i) -> uint32_t {
    if constexpr (std::is_same_v<T, float>) {
      return __float_as_uint(pack.values[i]);
    } else {
      return gpu::Pack2<T>(pack.values[2 * i], pack.values[2 * i + 1]);
    }
  };
  if constexpr (kCache == Cache::kEvictFirst) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(word(0)),
                 "r"(word(1)), "r"(word(2)), "r"(word(3))
                 : "memory");
  } else {
    *reinterpret_cast<RawVector*>(at) = {{word(0), word(1), word(2), word(3)}};
  }
}

// What a thread has in registers: one step's vectors, or one edge element. Value j of each pack is
// in the thread's column j % kColumns.
template <int kPacks, int kValues, int kColumns = 1>
struct Fragment {
  Location at[kPacks];
  Pack packs[kPacks];

  // Of the valid values in each column.
  __device__ float count() const {
    float total = 0;
#pragma unroll
    for (const Location& location : at) total += location.valid ? kValues / kColumns : 0;
    return total;
  }

  // Folds term(x) for a column's valid values into `total`, a pack at a time for accuracy.
  template <typename Op, typename Term>
  __device__ float Fold(const Term& term, int column = 0, float total = Op::kIdentity) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      float part = Op::Term(term(packs[i].values[column]));
#pragma unroll
      for (int j = column + kColumns; j < kValues; j += kColumns) {
        part = Op::Combine(part, Op::Term(term(packs[i].values[j])));
      }
      total = at[i].valid ? Op::Combine(total, part) : total;
    }
    return total;
  }

  // Sets each value to function(value, column).
  template <typename Function>
  __device__ void Map(const Function& function) {
#pragma unroll
    for (int i = 0; i < kPacks * kValues; ++i) {
      float& value = packs[i / kValues].values[i % kValues];
      value = function(value, i % kColumns);
    }
  }

  // Whole cache lines should leave L2 first, which keeps the prefetched ones there. A column tile
  // writes parts of cache lines, which should wait for the rest.
  template <typename T>
  __device__ void Store(T* origin) const {
    constexpr Cache kCache = kColumns == 1 ? Cache::kEvictFirst : Cache::kKeep;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!at[i].valid) continue;
      if constexpr (kValues == 1) {
        origin[at[i].offset] = gpu::FromFloat<T>(packs[i].values[0]);
      } else {
        StoreVector<kCache>(origin + at[i].offset, packs[i]);
      }
    }
  }
};

// Takes a block's range of a tile through shared memory with cp.async: forward for the statistics,
// and then backward for the output.
//
// Step s lies in stage s % stages, so the way forward leaves the last steps in shared memory. On
// the way back each freed stage takes the latest step that was dropped, which is the likeliest to
// be in L2. A thread reads only the vectors that it copied itself, so the stages need no barriers.
template <typename T, typename Layout>
class TilePipeline {
 public:
  // Starts the copies into all stages.
  __device__ TilePipeline(const ClusterPlan& plan, const Layout& layout, const T* x)
      : plan_(plan),
        layout_(layout),
        x_(x + layout.origin()),
        stages_(sm90::SharedAddress(gpu::DynamicShared<RawVector>() +
                                    plan.scratch_bytes() / kVectorBytes + threadIdx.x)),
        first_(sm90::ClusterRank() * plan.block_vectors + threadIdx.x),
        end_(min(static_cast<int>(sm90::ClusterRank() + 1) * plan.block_vectors,
                 plan.tile.vectors())) {
    // Keeps the address in a register. The compiler would work it out again for each vector.
    asm volatile("" : "+r"(stages_));
#pragma unroll 1
    for (int step = 0; step < plan.prologue_steps; ++step) {
      if (step < plan.steps) Copy(step, step);
      // Those past kStepsInFlight join the last group.
      if (step < kStepsInFlight - 1) sm90::CommitCopies();
    }
    sm90::CommitCopies();
  }

  // Each of these calls visit(fragment) with all of this thread's values.
  template <typename Visit>
  __device__ void Forward(const Visit& visit) const {
    VisitEdges(visit);
#pragma unroll 1
    for (int step = 0, stage = 0; step < plan_.steps; ++step, stage = Wrapped(stage + 1)) {
      visit(Read(step, stage));
      Fetch(step + kStepsInFlight, Wrapped(stage + kStepsInFlight), plan_.prologue_steps);
    }
  }

  template <typename Visit>
  __device__ void Backward(const Visit& visit) const {
    int stage = (plan_.steps - 1) % plan_.stages;
#pragma unroll 1
    for (int step = plan_.steps - 1; step >= 0; --step) {
      visit(Read(step, stage));
      Fetch(step - plan_.stages, stage, 0);
      stage = Wrapped(stage + plan_.stages - 1);
    }
    VisitEdges(visit);
  }

  // After Forward, if ClusterPlan::holds_tile: this thread has the vectors first() + n below end(),
  // for each multiple n of the block's threads, and staged(n) is one of them.
  __device__ int first() const { return first_; }
  __device__ int end() const { return end_; }
  __device__ RawVector staged(int n) const {
    return *static_cast<const RawVector*>(__cvta_shared_to_generic(stages_ + n * kVectorBytes));
  }

 private:
  __device__ int Wrapped(int stage) const {
    return stage < plan_.stages ? stage : stage - plan_.stages;
  }

  // From this thread's first vector to its vector number `i` of a step, or of a stage.
  __device__ int Offset(int step, int i) const {
    return (step * kStepVectors + i) * plan_.config.threads;
  }

  __device__ Location Locate(int step, int i) const {
    const int vector = first_ + Offset(step, i);
    Location location = layout_.Locate(vector);
    location.valid &= vector < end_;
    return location;
  }

  __device__ void Copy(int step, int stage) const {
#pragma unroll
    for (int i = 0; i < kStepVectors; ++i) {
      const Location at = Locate(step, i);
      const uint32_t to = stages_ + Offset(stage, i) * kVectorBytes;
      if (at.valid) sm90::CopyAsync(to, x_ + at.offset, kVectorBytes);
    }
  }

  // Commits a group even for a step below `least` or past the last, since Read counts groups.
  __device__ void Fetch(int step, int stage, int least) const {
    if (step >= least && step < plan_.steps) Copy(step, stage);
    sm90::CommitCopies();
  }

  // In either direction, at least kStepsInFlight - 1 groups have followed that of this step.
  __device__ auto Read(int step, int stage) const {
    sm90::WaitCopies<kStepsInFlight - 1>();
    Fragment<kStepVectors, kPerVector<T>, Layout::kColumns> fragment;
#pragma unroll
    for (int i = 0; i < kStepVectors; ++i) {
      fragment.at[i] = Locate(step, i);
      RawVector vector = {};
      if (fragment.at[i].valid) vector = staged(Offset(stage, i));
      fragment.packs[i] = DecodeVector<T>(vector);
    }
    return fragment;
  }

  // Edge elements come straight from global memory. Column tiles have none.
  template <typename Visit>
  __device__ void VisitEdges(const Visit& visit) const {
    if constexpr (Layout::kColumns == 1) {
      layout_.ForEachEdge([&](uint32_t offset) {
        visit(Fragment<1, 1>{{{offset, true}}, {{{gpu::ToFloat(x_[offset])}}}});
      });
    }
  }

  const ClusterPlan& plan_;
  const Layout& layout_;
  const T* const x_;
  uint32_t stages_;  // The shared address of this thread's first vector.
  const int first_;  // The number of this thread's first vector.
  const int end_;    // Of the block's range.
};

// Merges the lanes whose numbers differ only in the bits from `low` to below `end`, which are
// powers of two. All lanes of the warp must call.
template <typename State, int N>
__device__ void MergeLanes(State (&states)[N], int low, int end) {
  MergeThreads(states, [&](auto op, auto& values) {
#pragma unroll 1
    for (int distance = low; distance < end; distance *= 2) {
#pragma unroll
      for (float& value : values)
        value = op.Combine(value, gpu::ShuffleXor<sm90::kWarpSize>(value, distance));
    }
  });
}

// Merges load(0) to load(count - 1), for the first lane of each group of `lanes`. Both sizes are
// powers of two. All lanes of the warp must call.
template <typename State, typename Load>
__device__ State MergeInGroup(int lanes, int count, const Load& load) {
  State state[1];
  if (GroupLane(lanes) < count) state[0] = load(GroupLane(lanes));
#pragma unroll 1
  for (int i = GroupLane(lanes) + lanes; i < count; i += lanes) state[0].Merge(load(i));
  MergeLanes(state, 1, min(lanes, count));
  return state[0];
}

// Merges the states of all threads of a cluster, through shuffles and distributed shared memory.
// `states` are those of this thread's columns, from `first_column` on. In each block, one thread
// for each column calls finish(the column's total), and that is thread 0 for column 0. All blocks
// merge in the same order, so they agree to the bit. Returns `finish`'s results for those columns.
//
// Other blocks read this one's shared memory, so it must call sm90::ClusterWait before it ends.
template <typename State, int kColumns, typename Finish>
__device__ auto ClusterReduce(const ClusterPlan& plan, int first_column, State (&states)[kColumns],
                              const Finish& finish) {
  using Finished = decltype(finish(State()));
  static_assert(sizeof(State) <= kStateBytes && sizeof(Finished) <= kStateBytes);
  const int thread = static_cast<int>(threadIdx.x);
  const int columns = plan.tile.columns;
  const int warps = plan.config.threads / sm90::kWarpSize;
  State* const of_warps = gpu::DynamicShared<State>();
  State* const of_block = of_warps + warps * columns;
  auto* const finished = reinterpret_cast<Finished*>(of_block + columns);

  // In each warp, the lanes that have the same columns.
  MergeLanes(states, columns / kColumns, sm90::kWarpSize);
  if (sm90::LaneIndex() < columns / kColumns) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      of_warps[thread / sm90::kWarpSize * columns + first_column + j] = states[j];
  }
  __syncthreads();

  // The block's warps. From here on a group of lanes takes each column, and some warps take none.
  const int lanes = min(plan.config.threads >> Log2(columns), sm90::kWarpSize);
  const int column = thread >> Log2(lanes);
  if (column < columns) {
    const auto state = MergeInGroup<State>(
        lanes, warps, [&](int warp) { return of_warps[warp * columns + column]; });
    if (GroupLane(lanes) == 0) of_block[column] = state;
  }
  sm90::ClusterSyncShared();

  // The cluster's blocks. A cluster of one is launched as a plain block.
  if (column < columns) {
    const auto state = MergeInGroup<State>(lanes, plan.cluster, [&](int rank) {
      const void* from = plan.cluster == 1 ? of_block : __cluster_map_shared_rank(of_block, rank);
      return static_cast<const State*>(from)[column];
    });
    if (GroupLane(lanes) == 0) finished[column] = finish(state);
  }
  __syncthreads();
  sm90::ClusterArriveRelaxed();
  return static_cast<const Finished*>(finished + first_column);
}

inline gpu::Grid ClusterGrid(const ClusterPlan& plan) {
  return {plan.blocks(), plan.config.threads, plan.shared_bytes(), plan.cluster};
}

}  // namespace kernelserve::reduction
