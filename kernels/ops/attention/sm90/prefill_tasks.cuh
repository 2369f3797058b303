// Which task a block takes next, and what that task is.
#pragma once

#include "kernels/ops/attention/sequence.h"
#include "kernels/ops/attention/sm90/prefill.h"

namespace kernelserve::attention::prefill {

// A task as the scheduler hands it to the other warps. Rows count from the tile's first query,
// and keys from `first_key`.
struct Task {
  static constexpr int kNoneLeft = -1;

  int rows;
  int keys;  // Or kNoneLeft. A task with 0 keys still runs one block, of zeros.
  // Row i sees the keys from low + i up to, but not including, high + i.
  int low;
  int high;

  int first_key;  // On the token axis, or in the sequence if that is paged.
  int kv_index;
  int kv_head;
  int first_column;  // Of the value slice.

  // Positions in the sequence, for a rule that is not a window.
  int first_query;
  int skipped_keys;  // Before key 0.
  int first_target;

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

struct TaskIndex {
  int sequence;
  int stream;
  int tile;
};

// The block's task for this round. Dealing back and forth evens out tasks that get shorter.
__device__ inline uint32_t ClaimTask(const Schedule& schedule, uint32_t round) {
  if (round > 0 && schedule.claimed != nullptr) return gridDim.x + atomicAdd(schedule.claimed, 1);
  return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
}

__device__ inline uint32_t CountTasks(const Params& p, const Schedule& schedule) {
  return schedule.streams *
         (schedule.order == nullptr ? schedule.tiles : schedule.order[p.batch].first_tile);
}

// Places a task among `streams` of `tiles` each. A section is small enough for its keys to stay in
// L2, and large enough for its short causal tiles to fill the gaps that its long ones leave. The
// last section takes the remainder, because its gaps are the ones that count.
__device__ inline TaskIndex PlaceInSection(uint32_t task, uint32_t streams, uint32_t tiles,
                                           uint32_t section_tasks) {
  const uint32_t width = min((section_tasks + tiles - 1) / tiles, streams);
  const uint32_t last = streams / width - 1;
  const uint32_t section = min(task / (width * tiles), last);
  const uint32_t own_width = section == last ? streams - last * width : width;
  const uint32_t inside = task - section * width * tiles;
  return {.sequence = 0,
          .stream = static_cast<int>(section * width + inside % own_width),
          .tile = static_cast<int>(tiles - 1 - inside / own_width)};
}

// `task` is below CountTasks.
__device__ inline TaskIndex LocateTask(const Params& p, const Schedule& schedule, uint32_t task,
                                       int tile_rows) {
  const int batch = static_cast<int>(p.batch);
  if (schedule.order == nullptr) {
    const int tiles = (static_cast<int>(p.q_tokens) + tile_rows - 1) / tile_rows;
    const TaskIndex flat =
        PlaceInSection(task, batch * schedule.streams, tiles, schedule.section_tasks);
    return {flat.stream / schedule.streams, flat.stream % schedule.streams, flat.tile};
  }
  int rank = 0;
  for (int end = batch; end - rank > 1;) {
    const int middle = (rank + end) / 2;
    if (schedule.order[middle].first_tile * schedule.streams <= static_cast<int>(task)) {
      rank = middle;
    } else {
      end = middle;
    }
  }
  const OrderEntry entry = schedule.order[rank];
  TaskIndex index = PlaceInSection(task - entry.first_tile * schedule.streams, schedule.streams,
                                   schedule.order[rank + 1].first_tile - entry.first_tile,
                                   schedule.section_tasks);
  index.sequence = entry.sequence;
  return index;
}

// Moves the diagonal to end before the sequence's targets, and returns how many those are.
__device__ inline int64_t ApplyTargets(const IndexArray& num_targets, Sequence& s) {
  const int64_t targets = num_targets.present ? Clamp(num_targets[s.index], 0, s.queries) : 0;
  s.diagonal += targets;
  return targets;
}

template <Shape kShape, typename ScoreFunction>
__device__ inline QueryPlace DescribeTask(const Args& args, TaskIndex index, Task& task) {
  const Params& p = args.p;
  Sequence s = ResolveSequence(p, index.sequence);
  task.first_target = static_cast<int>(s.queries - ApplyTargets(args.num_targets, s));
  const int head = args.schedule.first_head + index.stream / args.schedule.slices;
  const int first = index.tile * kShape.rows();
  const int rows = static_cast<int>(Clamp(s.queries - first, 0, kShape.rows()));
  task.rows = rows;
  task.first_query = first;
  task.kv_index = static_cast<int>(s.kv_index);
  task.kv_head = head / static_cast<int>(p.group);
  task.first_column = index.stream % args.schedule.slices * kShape.value_dim;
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
  return {index.sequence, static_cast<int>(s.q_start) + first, head};
}

}  // namespace kernelserve::attention::prefill
