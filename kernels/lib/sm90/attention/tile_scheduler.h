// The tile scheduler of the persistent kernels: the order in which their blocks take tasks. A task
// is what FlashAttention-3 calls a work tile. tile_scheduler.cuh has the device's side.
#pragma once

#include "kernels/lib/attention/check.h"

namespace kernelserve::attention::fmha {

// A sequence's place in the order of work.
struct OrderEntry {
  int sequence;
  int first_tile;
};

// A task is one tile of one head slice, which is one value slice of one head. The tiles are of
// queries in the prefill kernel, and of keys in the backward kernel.
struct TileSchedule {
  int first_head = 0;
  int slices = 1;
  int head_slices = 0;  // Of one sequence.
  int tiles = 0;        // Of all sequences; with `order`, an upper bound.
  // Head slices are taken in sections of about this many tasks, and within one the last tiles
  // first.
  int section_tasks = 1;
  // Counts the tasks claimed after each block's first. If null, tasks are dealt out in turn.
  int* claimed = nullptr;
  // Where lengths vary: the sequences, then an entry whose first_tile is the number of tiles.
  OrderEntry* order = nullptr;
};

// Runs CheckAndPad on `checked` and its `results`, fills schedule.order with the sequences of `p`,
// and clears schedule.claimed.
Status LaunchOrdering(const Params& checked, const Results& results, const Params& p,
                      const TileSchedule& schedule, int tile_rows, Stream* stream);

}  // namespace kernelserve::attention::fmha
