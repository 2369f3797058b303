// Divides a call among a fixed number of workers, as stream-K divides a GEMM. The steps of all
// tiles stand in one line, and each worker takes an equal part of it. Only a tile in which a part
// ends is split, which suits tiles whose partial results are large.
#pragma once

#include "kernels/lib/reduce/scan.cuh"
#include "kernels/ops/attention/split/schedule.cuh"

namespace kernelserve::attention::decode {

// A tile takes this many places in the line before its steps, for its queries, and again after
// them, for its results.
inline constexpr int kMargin = 1;
inline constexpr int kShortestPart = 3;

// A tile's steps in the line. An idle tile has none, and one without keys has one.
struct Span {
  int first;
  int steps;
  int first_part;  // Which computes split 0.
};

struct Part {
  int begin;
  int end;
  int first_tile;  // Not set in an empty part.
};

struct Partition {
  int workers;
  Part* parts;
  Span* spans;
};

// A worker's place in its part.
struct Walk {
  int tile;
  int place;

  __device__ explicit Walk(const Part& part) : tile(part.first_tile), place(part.begin) {}

  // Moves on to the next place that is a step, and returns how many steps of that tile follow in
  // the part, with this one. That is 0 at the part's end.
  __device__ int Seek(const Schedule& s, const Partition& partition, const Part& part) {
    for (const int end = part.end; place < end && tile < s.tile_count; ++tile) {
      const Span& span = partition.spans[tile];
      place = max(place, span.first);
      const int steps = min(span.first + span.steps, end) - place;
      if (steps > 0) return steps;
    }
    return 0;
  }

  // Counted from the tile's first.
  __device__ int Key(const Partition& partition) const {
    return (place - partition.spans[tile].first) * kStepKeys;
  }
};

__device__ inline int PlacesOf(const Tile& tile) {
  return tile.rows == 0 ? 0 : max(tile.Steps(), 1) + 2 * kMargin;
}

// It runs as one block, in place of MakeSchedule, and fills what CombineSplits reads of `s`.
static __global__ void __launch_bounds__(kScheduleThreads, 1)
    MakePartition(const Params p, const Schedule s, const Partition partition) {
  __shared__ int sums[kScheduleThreads];
  __shared__ int partials, split_tiles, most_splits;
  gpu::PdlWait();  // First, since CombineSplits reads the index inputs before its own wait.
  gpu::PdlLaunchDependents();
  const auto thread = static_cast<int>(threadIdx.x);
  if (thread == 0) partials = split_tiles = most_splits = 0;
  const int run = CeilDiv(s.tile_count, kScheduleThreads);
  const int end_tile = min((thread + 1) * run, s.tile_count);
  int places = 0;
  for (int i = thread * run; i < end_tile; ++i) {
    places += PlacesOf(s.tiles[i] = ResolveTile(p, s.tiling, i));
  }
  gpu::BlockPrefixSums(places, sums);

  const int64_t total = sums[kScheduleThreads - 1];
  const int64_t used = Clamp(total / kShortestPart, 1, partition.workers);
  const auto begin_of = [&](int part) {
    return static_cast<int>(Clamp(part, 0, used) * total / used);
  };
  const auto part_at = [&](int place) {
    return static_cast<int>(((place + 1) * used - 1) / total);
  };
  for (int part = thread; part < partition.workers; part += kScheduleThreads) {
    partition.parts[part].begin = begin_of(part);
    partition.parts[part].end = begin_of(part + 1);
  }
  for (int i = thread * run, at = sums[thread] - places; i < end_tile; ++i) {
    Tile tile = s.tiles[i];
    if (tile.rows == 0) {
      partition.spans[i] = {at};
      continue;
    }
    const int end = at + PlacesOf(tile);
    const Span span = {at + kMargin, end - at - 2 * kMargin, part_at(at + kMargin)};
    partition.spans[i] = span;
    for (int part = at == 0 ? 0 : part_at(at - 1) + 1, last = part_at(end - 1); part <= last;
         ++part) {
      partition.parts[part].first_tile = i;
    }
    tile.splits = part_at(end - kMargin - 1) - span.first_part + 1;
    if (tile.splits > 1) {
      tile.first_partial = atomicAdd(&partials, tile.splits);
      s.split_tiles[atomicAdd(&split_tiles, 1)] = tile;
      atomicMax(&most_splits, tile.splits);
    }
    s.tiles[i] = tile;
    at = end;
  }
  __syncthreads();
  if (thread == 0) *s.counters = {.split_tiles = split_tiles, .most_splits = most_splits};
}

}  // namespace kernelserve::attention::decode
