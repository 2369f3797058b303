// What the host and the device sides of the Hopper prefill kernel agree on.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/backends/sections.h"
#include "kernels/lib/sm90/tensor_map.h"
#include "kernels/ops/attention/padding.h"

namespace kernelserve::attention::prefill {

inline constexpr int kGroupRows = 64;     // The queries of one consumer warpgroup.
inline constexpr int kChunkColumns = 64;  // The channels in one row of a swizzled tile.

// The compile-time sizes of one kernel. Smaller heads are filled up with zeros as they load.
struct Shape {
  int head_dim;
  int value_dim;  // Wider values are computed in slices, each a task of its own.
  int groups;     // Consumer warpgroups.
  int keys;       // In one block.
  int stages;     // Blocks of K, and of V, in shared memory.
  bool q_in_registers;

  KS_HOST_DEVICE constexpr int rows() const { return groups * kGroupRows; }
  KS_HOST_DEVICE constexpr int threads() const { return (groups + 1) * 128; }
};

// A view of q, k or v from which TMA loads `box` tokens at a time, of which any number at the end
// can be replaced by zeros. See MakeTokenMap.
struct TokenMap {
  static constexpr int kFar = 1 << 30;

  CUtensorMap map;
  int box;
  int outer_planes;  // Sequences or pages share the last axis with heads; each takes this many.
};

// A sequence's place in the order of work.
struct OrderEntry {
  int sequence;
  int first_tile;
};

// A task is one tile of queries for one stream, and a stream is one value slice of one head.
struct Schedule {
  int first_head = 0;
  int slices = 1;
  int streams = 0;  // Of one sequence.
  int tiles = 0;    // Of all sequences; with `order`, an upper bound.
  // Streams are taken in sections of about this many tasks, and within one the last tiles first.
  int section_tasks = 1;
  // Counts the tasks claimed after each block's first. If null, tasks are dealt out in turn.
  int* claimed = nullptr;
  // Where lengths vary: the sequences, then an entry whose first_tile is the number of tiles.
  OrderEntry* order = nullptr;
};

// What only the score functions of attention's relatives read.
struct Pointwise {
  bool gelu;  // Or else silu.
  float gain;
  bool hstu_rule;  // It says which keys are seen, and not the windows.
  int context;
  int reach;
};

struct Args {
  TokenMap q, k, v;
  Params p;
  Schedule schedule;
  // The scale is applied once: to each score if `scale_first`, or else inside the exponential.
  bool scale_first;
  float early_scale;  // Divided by the softcap, if there is one.
  float late_scale;
  bool even_mask_rows;  // Their length, that is.
  // If present: how many of each sequence's last queries lie past the end of its diagonal.
  IndexArray num_targets;
  Pointwise pointwise;
  SectionCounters* counters = nullptr;
};

struct Variant {
  Shape shape;
  void (*kernel)(Args);
  int shared_bytes;
  int teraflops;  // On long sequences; only compared between shapes for the same heads.
};

// The same shapes for both dtypes, from the narrowest heads to the widest.
std::span<const Variant> BFloat16Variants();
std::span<const Variant> HalfVariants();

// Runs CheckAndPad on `checked` and its `results`, fills schedule.order with the sequences of `p`,
// and clears schedule.claimed.
Status LaunchOrdering(const Params& checked, const Results& results, const Params& p,
                      const Schedule& schedule, int tile_rows, Stream* stream);

}  // namespace kernelserve::attention::prefill
