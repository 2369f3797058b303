// Divides a decode call among blocks. Only the device knows the lengths, so a first kernel cuts
// each tile's keys into splits of about equal length: one long sequence among short ones, or a
// block table far wider than its contents, then still loads every processor alike.
#pragma once

#include <cstdint>

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/reduce/warp.cuh"

namespace kernelserve::attention::decode {

// A block goes through its split this many keys at a time.
inline constexpr int kStepKeys = 64;
// In steps: the shortest split worth combining, and the shortest that hides its own set-up.
inline constexpr int kShortestSplit = 2;
inline constexpr int kEfficientSplit = 16;

// Some rows of one sequence, where a row is a query under one head of a group. The same tile
// serves every KV head.
struct Tile {
  Sequence sequence;
  int first_row;
  int rows;  // 0 in an idle tile.
  int first_key;
  int end_key;
  int splits;
  int first_partial;  // Where there are several splits.

  __device__ int Steps() const { return CeilDiv(end_key - first_key, kStepKeys); }
};

struct Split {
  int tile;
  int split;
};

struct Counters {
  int total_splits;
  int split_tiles;
  int most_splits;
  int taken;  // Work items (a split under one KV head) handed out after each block's first.
};

struct Schedule {
  QueryTiling tiling;
  int tile_count = 0;
  int wave_splits = 0;    // As many as the device runs at once.
  int target_splits = 0;  // Splitting adds at most this many.
  int partial_rows = 0;   // The most rows that a tile has.

  Counters* counters = nullptr;
  Tile* tiles = nullptr;
  Split* splits = nullptr;
  Tile* split_tiles = nullptr;  // Copies of those with several splits.
  // By [partial, KV head, row]: the greatest score with the sum of probabilities, and the weighted
  // sum of values. Both sums are relative to that score.
  float2* partial_stats = nullptr;
  float* partial_values = nullptr;

  __device__ int64_t PartialRow(const Params& p, int partial, int kv_head, int row) const {
    return (partial * p.kv_heads + kv_head) * partial_rows + row;
  }
};

// One row of a tile.
struct Row {
  int query;
  int head;

  __device__ static Row Of(const Params& p, const Tile& tile, int kv_head, int row) {
    const auto group = static_cast<int>(p.group);
    return {(tile.first_row + row) / group, kv_head * group + (tile.first_row + row) % group};
  }

  __device__ int64_t Offset(const Tile& tile, const Strides& strides) const {
    return tile.sequence.QueryOffset(strides, query, head);
  }
};

// One split under one KV head.
struct WorkItem {
  Tile tile;
  int kv_head;
  int split;
  int first_key;
  int end_key;

  __device__ static WorkItem At(const Params& p, const Schedule& s, int index) {
    const auto kv_heads = static_cast<int>(p.kv_heads);
    const Split place = s.splits[index / kv_heads];
    const Tile tile = s.tiles[place.tile];
    const int steps = tile.Steps() / tile.splits;
    const int longer = tile.Steps() % tile.splits;
    const auto start = [&](int split) {
      return min(tile.first_key + (split * steps + min(split, longer)) * kStepKeys, tile.end_key);
    };
    return {tile, index % kv_heads, place.split, start(place.split), start(place.split + 1)};
  }
};

__device__ inline Tile ResolveTile(const Params& p, const QueryTiling& tiling, int index) {
  const QueryTiling::Tile place = tiling.Locate(p, index);
  Tile tile = {.sequence = ResolveSequence(p, place.sequence)};
  const int64_t rows_left = tile.sequence.queries * p.group - place.first_row;
  if (rows_left <= 0) return tile;
  tile.first_row = static_cast<int>(place.first_row);
  tile.rows = static_cast<int>(Clamp(rows_left, 0, tiling.tile_rows));
  const Range keys = VisibleKeys(p, tile.sequence, Row::Of(p, tile, 0, 0).query,
                                 Row::Of(p, tile, 0, tile.rows - 1).query);
  tile.first_key = static_cast<int>(keys.begin);
  tile.end_key = static_cast<int>(keys.end);
  return tile;
}

// Short splits fill the device on a small call. On a large one they are kept long enough to be
// efficient, and numerous enough that the last to finish hardly matters.
__device__ inline int StepsPerSplit(const Schedule& s, int64_t total_steps) {
  const int64_t to_fill =
      Clamp(CeilDiv(total_steps, s.wave_splits), kShortestSplit, kEfficientSplit);
  constexpr int64_t kWholeTile = INT32_MAX / kStepKeys;
  return static_cast<int>(Clamp(CeilDiv(total_steps, s.target_splits), to_fill, kWholeTile));
}

inline constexpr int kScheduleThreads = 256;
inline constexpr int kSumLanes = 32;

// It runs as one block. The atomics decide where things are stored, never what is computed.
static __global__ void __launch_bounds__(kScheduleThreads)
    MakeSchedule(const Params p, const Schedule s) {
  __shared__ unsigned long long total_steps;
  __shared__ int total_splits, partials, split_tiles, most_splits;
  gpu::PdlWait();  // First, since CombineSplits reads the index inputs before its own wait.
  gpu::PdlLaunchDependents();
  if (threadIdx.x == 0) total_steps = total_splits = partials = split_tiles = most_splits = 0;
  __syncthreads();

  unsigned long long steps = 0;
  for (int i = static_cast<int>(threadIdx.x); i < s.tile_count; i += kScheduleThreads) {
    const Tile tile = s.tiles[i] = ResolveTile(p, s.tiling, i);
    steps += tile.Steps();
  }
  for (int distance = kSumLanes / 2; distance > 0; distance /= 2) {
    steps += gpu::ShuffleXor<kSumLanes>(steps, distance);
  }
  if (threadIdx.x % kSumLanes == 0 && steps > 0) atomicAdd(&total_steps, steps);
  __syncthreads();

  const int split_steps = StepsPerSplit(s, static_cast<int64_t>(total_steps));
  for (int i = static_cast<int>(threadIdx.x); i < s.tile_count; i += kScheduleThreads) {
    Tile& tile = s.tiles[i];
    if (tile.rows == 0) continue;
    const int splits = tile.splits = max(CeilDiv(tile.Steps(), split_steps), 1);
    const int first_split = atomicAdd(&total_splits, splits);
    for (int split = 0; split < splits; ++split) s.splits[first_split + split] = {i, split};
    if (splits == 1) continue;
    tile.first_partial = atomicAdd(&partials, splits);
    s.split_tiles[atomicAdd(&split_tiles, 1)] = tile;
    atomicMax(&most_splits, splits);
  }
  __syncthreads();
  if (threadIdx.x == 0) *s.counters = {total_splits, split_tiles, most_splits, 0};
}

}  // namespace kernelserve::attention::decode
