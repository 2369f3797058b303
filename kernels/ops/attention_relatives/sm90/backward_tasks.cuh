// What a task of the backward pass is, and which queries it visits.
#pragma once

#include "kernels/ops/attention/sm90/prefill_tasks.cuh"
#include "kernels/ops/attention_relatives/sm90/backward.h"
#include "kernels/ops/attention_relatives/sm90/hstu_rule.h"

namespace kernelserve::relatives::backward {

using attention::Clamp;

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
  HstuRule rule;
  // Element offsets of row 0.
  int64_t dk_offset;
  int64_t dv_offset;

  // The queries that see a row. Only the context can be an extra run.
  __device__ Runs SeenBy(const Args& args, int row) const {
    if (row >= keys) return {};
    if (args.pointwise.hstu_rule) return rule.QueriesOf(first_key + row, queries);
    return {max(low + row, 0), min(high + row, queries)};
  }
};

// One tile of queries of one head.
struct alignas(16) Step {
  int first_query;
  int slot;
  int edge;  // Whether some pairs are hidden.
};

// What only the producer needs to know of a task.
struct Route {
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
  int clear_begin = 0;
  int clear_end = 0;

  __device__ int tiles() const { return context_tiles + end_tile - begin_tile; }
  __device__ int Tile(int i) const {
    return i < context_tiles ? i : i - context_tiles + begin_tile;
  }
};

// A later key's run of queries begins no earlier, and unless the key is a target, ends no earlier.
template <Shape kShape>
__device__ inline void FindQueries(const Args& args, const Task& task, Route& route) {
  const Runs first = task.SeenBy(args, 0);
  const Runs last = task.SeenBy(args, max(task.keys - 1, 0));
  const int last_before_targets = task.rule.first_target - 1 - task.first_key;
  int end = last.end;
  if (last_before_targets >= 0) end = max(end, task.SeenBy(args, last_before_targets).end);
  if (first.begin >= end) return;
  route.begin_tile = first.begin / kShape.queries;
  route.end_tile = (end + kShape.queries - 1) / kShape.queries;
  route.context_tiles =
      min((first.extra_end + kShape.queries - 1) / kShape.queries, route.begin_tile);
  route.clear_begin = last.begin;
  route.clear_end = task.keys == kTileKeys ? min(first.end, last.end) : 0;
}

template <Shape kShape>
__device__ inline Route DescribeTask(const Args& args, prefill::TaskIndex index, Task& task) {
  const attention::Params& p = args.p;
  attention::Sequence s = ResolveSequence(p, index.sequence);
  const attention::Sequence stored = ResolveSequence(args.keys, index.sequence);
  const int64_t targets = prefill::ApplyTargets(args.num_targets, s);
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
  task.rule = HstuRule::Of(args.pointwise.context, args.pointwise.reach,
                           static_cast<int>(s.queries - targets));
  task.dk_offset = stored.QueryOffset(p.k_strides, first, index.stream);
  task.dv_offset = stored.QueryOffset(p.v_strides, first, index.stream);

  const int q_start = static_cast<int>(s.q_start);
  const int dense_tiles = (static_cast<int>(p.q_tokens) + kShape.queries - 1) / kShape.queries;
  Route route = {.sequence = index.sequence,
                 .kv_head = index.stream,
                 .first_query_token = q_start,
                 .first_key_token = static_cast<int>(stored.q_start) + first,
                 .first_slot = p.packed_q() ? q_start / kShape.queries + index.sequence
                                            : index.sequence * dense_tiles};
  FindQueries<kShape>(args, task, route);
  task.steps = route.tiles() * static_cast<int>(p.group);
  return route;
}

}  // namespace kernelserve::relatives::backward
