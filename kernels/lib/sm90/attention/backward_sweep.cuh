// The work of the backward kernels that take a mask and kv_index.
//
// A block owns 128 tokens of one head: keys, or for the wide kernel's dq, queries. They are the
// rows of its scores. A sweep takes them past the other side's tokens in one sequence, a tile of
// columns at each step. Keys have a sweep for each sequence that reads them, with every head of
// their group in it.
#pragma once

#include "kernels/lib/sm90/attention/backward_task.cuh"
#include "kernels/lib/sm90/attention/tile_coverage.cuh"

namespace kernelserve::attention::fmha::backward {

struct Sweep {
  static constexpr int kNoneLeft = Task::kNoneLeft;

  int steps;      // Or kNoneLeft.
  int continues;  // Whether the accumulators hold the sums of earlier sweeps.
  int reached;    // The rows that this sweep or an earlier one adds to.
  int stored;     // The rows to write after it; 0 if another sweep follows.
  int first_row;  // In its sequence.
  int rows;       // That this sequence uses.
  int columns;    // The sequence's tokens on the other side.
  // Under windows, row i meets the columns from low + i up to high + i.
  int low;
  int high;
  // Element offsets of row 0: in dk or dq, and in dv.
  int64_t dk_offset;
  int64_t dv_offset;
  int first_slot;  // Of the query sequence, in `head` of the queries.

  // For the producer only.
  TaskIndex task;
  int sequence;     // Of the queries, or -1 for keys that none reads.
  int next_reader;  // The `sequence` of the task's next sweep, or -1.
  int head;         // Of the queries; with a group, its first.
  int first_tile;
  int candidates;  // The steps that the windows leave, before the mask.
  int own_token;
  int other_outer, other_token, other_head;

  __device__ float Gain(const Args& /*args*/, int row) const { return row < reached ? 1 : 0; }
};

// Its `first_query` is the first column, and `masked` is set if anything changes a score.
struct alignas(16) SweepStep : Step {
  int64_t mask_offset;  // Of row 0 and the first column.
  TileCoverage coverage;
  int edge;  // Whether the windows or a sequence's end hide some pairs.
};

// Fills in the positions of a sweep that has its `task`, `sequence` and `next_reader`.
template <bool kOwnsKeys, int kColumns>
__device__ inline void DescribeSweep(const Args& args, Sweep& sweep) {
  const Params& p = args.p;
  const TaskIndex& index = sweep.task;
  const Sequence stored = ResolveSequence(kOwnsKeys ? args.keys : p, index.sequence);
  const int tokens = static_cast<int>(stored.queries);
  // The schedule starts at the last tile, but of the keys the first is the longest.
  const int tile = kOwnsKeys ? max((tokens - 1) / kTileKeys - index.tile, 0) : index.tile;
  const int first = tile * kTileKeys;
  sweep.first_row = first;
  sweep.rows = max(0, min(tokens - first, kTileKeys));
  sweep.stored = sweep.next_reader < 0 ? sweep.rows : 0;
  sweep.own_token = static_cast<int>(stored.q_start) + first;
  sweep.dk_offset =
      stored.QueryOffset(kOwnsKeys ? p.k_strides : p.q_strides, first, index.head_slice);
  sweep.dv_offset = stored.QueryOffset(p.v_strides, first, index.head_slice);
  const int group = static_cast<int>(p.group);
  sweep.head = kOwnsKeys ? index.head_slice * group : index.head_slice;
  sweep.other_head = kOwnsKeys ? sweep.head : index.head_slice / group;
  sweep.candidates = 0;
  if (sweep.sequence < 0) return;

  const Sequence s = kOwnsKeys ? ResolveSequence(p, sweep.sequence) : stored;
  sweep.other_outer = kOwnsKeys ? sweep.sequence : static_cast<int>(s.kv_index);
  sweep.other_token = static_cast<int>(kOwnsKeys ? s.q_start : s.k_start);
  sweep.first_slot = sweep.head * args.query_tiles + FirstSlot<kColumns>(p, s);
  const int rows =
      max(0, min(static_cast<int>(kOwnsKeys ? s.keys : s.queries) - first, sweep.rows));
  const int columns = static_cast<int>(kOwnsKeys ? s.queries : s.keys);
  const int64_t diagonal = kOwnsKeys ? first - s.diagonal : first + s.diagonal;
  const auto narrow = [&](int64_t column) {
    return static_cast<int>(Clamp(column, -kTileKeys, columns));
  };
  sweep.rows = rows;
  sweep.columns = columns;
  sweep.low = narrow(diagonal - (kOwnsKeys ? p.window_right : p.window_left));
  sweep.high = narrow(diagonal + (kOwnsKeys ? p.window_left : p.window_right) + 1);
  const int begin = max(sweep.low, 0);
  const int end = min(sweep.high + rows - 1, columns);
  if (rows == 0 || begin >= end) return;
  sweep.first_tile = begin / kColumns;
  sweep.candidates = ((end - 1) / kColumns + 1 - sweep.first_tile) * (kOwnsKeys ? group : 1);
}

}  // namespace kernelserve::attention::fmha::backward
