// What a task of the backward pass is, and which queries it visits.
#pragma once

#include "kernels/lib/sm90/attention/backward.h"
#include "kernels/lib/sm90/attention/hstu_mask.h"
#include "kernels/lib/sm90/attention/tile_scheduler.cuh"
#include "kernels/lib/sm90/tma.cuh"

namespace kernelserve::attention::fmha::backward {

inline constexpr int kConsumerWarps = kWarpgroups * sm90::kWarpgroupSize / sm90::kWarpSize;
inline constexpr int kTaskSlots = 2;
using TaskCursor = sm90::RingCursor<kTaskSlots>;

// Prepares the barriers of a kernel's three rings, and its tensor maps.
template <bool kSweeps, typename Storage>
__device__ inline void BeginBlock(const Args& args, Storage& shared) {
  if (threadIdx.x == 0) {
    shared.own_ring.Init(kConsumerWarps);
    shared.step_ring.Init(kConsumerWarps);
    shared.task_ring.Init(kConsumerWarps);
    if constexpr (kSweeps) shared.task_wanted.Init(1);
    sm90::FenceBarrierInit();
  }
  if (threadIdx.x == sm90::kWarpSize) {
    sm90::PrefetchMap(args.q.map);
    sm90::PrefetchMap(args.d_out.map);
    sm90::PrefetchMap(args.k.map);
    sm90::PrefetchMap(args.v.map);
  }
  __syncthreads();
}

// A task as the producer hands it to the consumers. Rows count from the tile's first key, and
// queries from their sequence's first.
struct Task {
  static constexpr int kNoneLeft = -1;

  int steps;   // Or kNoneLeft.
  int stored;  // Rows that dk and dv have.
  int keys;    // Those of them that the sequence uses.
  int first_key;
  int queries;
  // Under windows, row i is seen by the queries from low + i up to high + i.
  int low;
  int high;
  HstuMask hstu;
  // Element offsets of row 0.
  int64_t dk_offset;
  int64_t dv_offset;

  // What multiplies a row's sums. It is 0 if no step reached the row.
  __device__ float Gain(const Args& args, int row) const {
    return steps > 0 && row < keys ? args.late_gain : 0;
  }

  // The queries that see a row. Only the context can be an extra range.
  __device__ Ranges SeenBy(const Args& args, int row) const {
    if (row >= keys) return {};
    if (args.pointwise.hstu_mask) return hstu.QueriesOf(first_key + row, queries);
    return {max(low + row, 0), min(high + row, queries)};
  }
};

// One tile of queries of one head.
struct alignas(16) Step {
  enum Scoring : uint8_t { kSoftmax, kSilu, kCappedSoftmax };

  int first_query;
  int slot;
  int scoring;
  int masked;  // Whether some pairs are hidden.
};

// What only the producer needs to know of a task.
struct QueryTiles {
  int sequence;
  int kv_head;
  int first_query_token;
  int first_key_token;
  int first_slot;  // Of the sequence, in head 0.
  // It visits the tiles of queries below `context_tiles`, and those in [begin_tile, end_tile).
  int context_tiles = 0;
  int begin_tile = 0;
  int end_tile = 0;
  // The queries that see all its rows.
  int unmasked_begin = 0;
  int unmasked_end = 0;

  __device__ int tiles() const { return context_tiles + end_tile - begin_tile; }
  __device__ int Tile(int i) const {
    return i < context_tiles ? i : i - context_tiles + begin_tile;
  }
};

// A later key's range of queries begins no earlier, and unless the key is a target, ends no
// earlier.
template <TileShape kShape>
__device__ inline void FindQueries(const Args& args, const Task& task, QueryTiles& visit) {
  const Ranges first = task.SeenBy(args, 0);
  const Ranges last = task.SeenBy(args, max(task.keys - 1, 0));
  const int last_before_targets = task.hstu.first_target - 1 - task.first_key;
  int end = last.end;
  if (last_before_targets >= 0) end = max(end, task.SeenBy(args, last_before_targets).end);
  if (first.begin >= end) return;
  visit.begin_tile = first.begin / kShape.queries;
  visit.end_tile = (end + kShape.queries - 1) / kShape.queries;
  visit.context_tiles =
      min((first.extra_end + kShape.queries - 1) / kShape.queries, visit.begin_tile);
  visit.unmasked_begin = last.begin;
  visit.unmasked_end = task.keys == kTileKeys ? min(first.end, last.end) : 0;
}

// Of a sequence's tiles of queries, in head 0.
template <int kQueries>
__device__ inline int FirstSlot(const Params& p, const Sequence& s) {
  const int dense_tiles = (static_cast<int>(p.q_tokens) + kQueries - 1) / kQueries;
  const int index = static_cast<int>(s.index);
  return p.packed_q() ? static_cast<int>(s.q_start) / kQueries + index : index * dense_tiles;
}

template <TileShape kShape>
__device__ inline QueryTiles DescribeTask(const Args& args, TaskIndex index, Task& task) {
  const Params& p = args.p;
  Sequence s = ResolveSequence(p, index.sequence);
  const Sequence stored = ResolveSequence(args.keys, index.sequence);
  const int64_t targets = ApplyTargets(args.num_targets, s);
  // The schedule starts at the last tile, but here the first is the longest.
  const int last_tile = (static_cast<int>(stored.queries) - 1) / kTileKeys;
  const int first = max(last_tile - index.tile, 0) * kTileKeys;
  task.stored = static_cast<int>(Clamp(stored.queries - first, 0, kTileKeys));
  task.keys = static_cast<int>(Clamp(s.keys - first, 0, task.stored));
  task.first_key = first;
  task.queries = static_cast<int>(s.queries);
  const int64_t diagonal = first - s.diagonal;
  task.low = static_cast<int>(Clamp(diagonal - p.window_right, -kTileKeys, s.queries));
  task.high = static_cast<int>(Clamp(diagonal + p.window_left + 1, -kTileKeys, s.queries));
  task.hstu = HstuMask::Of(args.pointwise.context, args.pointwise.max_attn_len,
                           static_cast<int>(s.queries - targets));
  task.dk_offset = stored.QueryOffset(p.k_strides, first, index.head_slice);
  task.dv_offset = stored.QueryOffset(p.v_strides, first, index.head_slice);

  QueryTiles visit = {.sequence = index.sequence,
                      .kv_head = index.head_slice,
                      .first_query_token = static_cast<int>(s.q_start),
                      .first_key_token = static_cast<int>(stored.q_start) + first,
                      .first_slot = FirstSlot<kShape.queries>(p, s)};
  FindQueries<kShape>(args, task, visit);
  task.steps = visit.tiles() * static_cast<int>(p.group);
  return visit;
}

}  // namespace kernelserve::attention::fmha::backward
