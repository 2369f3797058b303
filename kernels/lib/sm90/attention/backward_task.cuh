// What a task of the backward pass is, and which queries it visits.
#pragma once

#include "kernels/lib/sm90/attention/backward.h"
#include "kernels/lib/sm90/attention/hstu_mask.h"
#include "kernels/lib/sm90/attention/tile_scheduler.cuh"

namespace kernelserve::attention::fmha::backward {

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

  const int q_start = static_cast<int>(s.q_start);
  const int dense_tiles = (static_cast<int>(p.q_tokens) + kShape.queries - 1) / kShape.queries;
  QueryTiles visit = {.sequence = index.sequence,
                      .kv_head = index.head_slice,
                      .first_query_token = q_start,
                      .first_key_token = static_cast<int>(stored.q_start) + first,
                      .first_slot = p.packed_q() ? q_start / kShape.queries + index.sequence
                                                 : index.sequence * dense_tiles};
  FindQueries<kShape>(args, task, visit);
  task.steps = visit.tiles() * static_cast<int>(p.group);
  return visit;
}

}  // namespace kernelserve::attention::fmha::backward
