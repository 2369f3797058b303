// Merges the states of all threads of a cluster, through shuffles, shared memory and distributed
// shared memory.
#pragma once

#include "kernels/lib/reduce/sm90/layout.cuh"

namespace kernelserve::reduction {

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
