// Which task a block of a persistent kernel takes next.
#pragma once

#include "kernels/lib/attention/sequence.h"
#include "kernels/lib/sm90/attention/tile_scheduler.h"

namespace kernelserve::attention::fmha {

struct TaskIndex {
  int sequence;
  int head_slice;
  int tile;
};

// The task that this block takes after `task_number` others. Dealing back and forth evens out tasks
// that get shorter.
__device__ inline uint32_t ClaimTask(const TileSchedule& schedule, uint32_t task_number) {
  if (task_number > 0 && schedule.claimed != nullptr)
    return gridDim.x + atomicAdd(schedule.claimed, 1);
  return task_number * gridDim.x + (task_number % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
}

__device__ inline uint32_t CountTasks(const Params& p, const TileSchedule& schedule) {
  return schedule.head_slices *
         (schedule.order == nullptr ? schedule.tiles : schedule.order[p.batch].first_tile);
}

// Places a task among `head_slices` of `tiles` each. A section is small enough for its keys to stay
// in L2, and large enough for its short causal tiles to fill the gaps that its long ones leave. The
// last section takes the remainder, because its gaps are the ones that count.
__device__ inline TaskIndex PlaceInSection(uint32_t task, uint32_t head_slices, uint32_t tiles,
                                           uint32_t section_tasks) {
  const uint32_t width = min((section_tasks + tiles - 1) / tiles, head_slices);
  const uint32_t last = head_slices / width - 1;
  const uint32_t section = min(task / (width * tiles), last);
  const uint32_t own_width = section == last ? head_slices - last * width : width;
  const uint32_t inside = task - section * width * tiles;
  return {.sequence = 0,
          .head_slice = static_cast<int>(section * width + inside % own_width),
          .tile = static_cast<int>(tiles - 1 - inside / own_width)};
}

// `task` is below CountTasks.
__device__ inline TaskIndex LocateTask(const Params& p, const TileSchedule& schedule, uint32_t task,
                                       int tile_rows) {
  const int batch = static_cast<int>(p.batch);
  if (schedule.order == nullptr) {
    const int tiles = (static_cast<int>(p.q_tokens) + tile_rows - 1) / tile_rows;
    const TaskIndex flat =
        PlaceInSection(task, batch * schedule.head_slices, tiles, schedule.section_tasks);
    return {flat.head_slice / schedule.head_slices, flat.head_slice % schedule.head_slices,
            flat.tile};
  }
  int rank = 0;
  for (int end = batch; end - rank > 1;) {
    const int middle = (rank + end) / 2;
    if (schedule.order[middle].first_tile * schedule.head_slices <= static_cast<int>(task)) {
      rank = middle;
    } else {
      end = middle;
    }
  }
  const OrderEntry entry = schedule.order[rank];
  TaskIndex index = PlaceInSection(
      task - entry.first_tile * schedule.head_slices, schedule.head_slices,
      schedule.order[rank + 1].first_tile - entry.first_tile, schedule.section_tasks);
  index.sequence = entry.sequence;
  return index;
}

}  // namespace kernelserve::attention::fmha
