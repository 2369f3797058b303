// A task of the prefill kernel: one tile of queries of one head, and the keys that they see.
#pragma once

#include "kernels/lib/sm90/attention/prefill.h"
#include "kernels/lib/sm90/attention/tile_scheduler.cuh"

namespace kernelserve::attention::fmha::prefill {

// A task as the scheduler hands it to the other warps. Rows count from the tile's first query,
// and keys from `first_key`.
struct Task {
  static constexpr int kNoneLeft = -1;

  int rows;
  int keys;  // Or kNoneLeft. A task with 0 keys still runs one key tile, of zeros.
  // Row i sees the keys from low + i up to, but not including, high + i.
  int low;
  int high;

  int first_key;  // On the token axis, or in the sequence if that is paged.
  int kv_index;
  int kv_head;
  int first_column;  // Of the value slice.

  // Positions in the sequence, for a mask that is not a window.
  int first_query;
  int skipped_keys;  // Before key 0.
  int first_target;
  int mask_plane;  // In Args::mask_blocks, for a shape that skips.

  // Element offsets of row 0, and in the mask of its key 0.
  int64_t out_offset;
  int64_t lse_offset;
  int64_t mask_offset;
};

// Where a task's queries are.
struct QueryPlace {
  int outer;
  int token;
  int head;
};

template <TileShape kShape, typename ScoreFunction>
__device__ inline QueryPlace DescribeTask(const Args& args, TaskIndex index, Task& task) {
  const Params& p = args.p;
  Sequence s = ResolveSequence(p, index.sequence);
  task.first_target = static_cast<int>(s.queries - ApplyTargets(args.num_targets, s));
  const int head = args.schedule.first_head + index.head_slice / args.schedule.slices;
  const int first = index.tile * kShape.rows();
  const int rows = static_cast<int>(Clamp(s.queries - first, 0, kShape.rows()));
  task.rows = rows;
  task.first_query = first;
  task.kv_index = static_cast<int>(s.kv_index);
  task.kv_head = head / static_cast<int>(p.group);
  task.first_column = index.head_slice % args.schedule.slices * kShape.value_dim;
  task.out_offset = s.QueryOffset(p.out_strides, first, head) + task.first_column;
  task.lse_offset = s.QueryOffset(p.lse_strides, first, head);

  const Range visible = ScoreFunction::KeysFor(args, s, task);
  int begin = static_cast<int>(visible.begin);
  if (p.paged()) begin -= begin % args.k.box;  // A box must not cross into another page.
  const int keys = visible.size() == 0 ? 0 : static_cast<int>(visible.end) - begin;
  const int64_t diagonal = first + s.diagonal - begin;
  task.keys = keys;
  task.skipped_keys = begin;
  task.low = static_cast<int>(Clamp(diagonal - p.window_left, -kShape.rows(), keys));
  task.high = static_cast<int>(Clamp(diagonal + p.window_right + 1, -kShape.rows(), keys));
  task.first_key = static_cast<int>(s.k_start) + begin;
  task.mask_offset = p.mask.Row(s.index, head, first) + begin * p.mask.key_stride;
  if constexpr (kShape.skips) {
    task.mask_plane = static_cast<int>(args.mask_blocks.Plane(s.index, head));
  }
  return {index.sequence, static_cast<int>(s.q_start) + first, head};
}

}  // namespace kernelserve::attention::fmha::prefill
