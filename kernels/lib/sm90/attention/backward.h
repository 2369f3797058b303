// What the host and the device sides of the Hopper backward pass agree on.
#pragma once

#include <span>

#include "kernels/lib/attention/mask_blocks.cuh"
#include "kernels/lib/sm90/attention/pointwise.h"
#include "kernels/lib/sm90/attention/tile_scheduler.h"
#include "kernels/lib/sm90/attention/token_map.h"

namespace kernelserve::attention::fmha::backward {

inline constexpr int kWarpgroups = 2;  // Consumer warpgroups.
inline constexpr int kTileKeys = kWarpgroups * kWarpgroupRows;
inline constexpr int kThreads = (kWarpgroups + 1) * 128;

// The compile-time sizes of one kernel. Smaller heads are filled up with zeros as they load.
struct TileShape {
  int channels;  // Of q, k and v.
  int queries;   // In a tile.
  int stages;    // Tiles of q, and of d_out, in shared memory.

  // A warpgroup computes a part of each step's dq, transposed: 64 channels by this many queries.
  KS_HOST_DEVICE constexpr int part_queries() const {
    return queries * channels / (kWarpgroups * kChunkColumns);
  }
  KS_HOST_DEVICE constexpr int PartChannel(int group) const {
    return group * kChunkColumns % channels;
  }
  KS_HOST_DEVICE constexpr int PartQuery(int group) const {
    return group * part_queries() % queries;
  }

  // The floats that one tile of queries has in Args::dq_accum.
  KS_HOST_DEVICE constexpr int dq_floats() const { return queries * channels; }

  // A tile's floats in Args::statistics are three arrays over its queries.
  KS_HOST_DEVICE constexpr int minus_lse_at() const { return 0; }  // In base 2.
  KS_HOST_DEVICE constexpr int minus_delta_at() const { return queries; }
  // Usually these are all NaN. But if some query's lse has lost its sum (see statistics.h), they
  // are subtracted from the scores before the scale is applied. That query then has its row maximum
  // here, and the lse of the differences. The tile's other queries have 0. Kernels that work in
  // sweeps subtract them after the scale and the mask.
  KS_HOST_DEVICE constexpr int row_max_at() const { return 2 * queries; }
  KS_HOST_DEVICE constexpr int statistics() const { return 3 * queries; }
};

struct Args {
  TokenMap q, k, v, d_out;
  Params p;     // Its `out` and `lse` are read, in the softmax heads.
  Params keys;  // The stored keys in the place of the queries, for the schedule.
  TileSchedule schedule;
  IndexArray num_targets;
  Pointwise pointwise;
  int softmax_heads;
  // A score that gets probability 0 and slope 0.
  float hidden;
  // Multiplies the finished gradients. It takes over the silu's gain, which could make f16
  // probabilities subnormal, unless softmax heads share the accumulators.
  float late_gain;
  float scale_over_cap;  // If there is a softcap.

  // Each tile of queries of each head has a slot: head * query_tiles + its QueryTiling number.
  int query_tiles;
  // The f32 sums of dq, in the order of the accumulators: by warp, then by four registers, then by
  // lane.
  float* dq_accum;
  float* statistics;  // See TileShape.

  const void* d_out_data;
  void* dq;
  void* dk;
  void* dv;

  // For the kernels that work in sweeps.
  MaskBlocks mask_blocks{Params()};
  int mask_element_bytes;
  // With kv_index: each key sequence's first reader, and then each reader's next. -1 ends a list.
  int* readers;
};

// What one launch computes.
enum class Gradients : uint8_t { kAll, kDk, kDq, kDv };
inline constexpr int kMostLaunches = 3;

struct KernelConfig {
  TileShape shape;
  void (*kernel)(Args);
  int shared_bytes;
  bool sweeps = false;  // See backward_sweep.cuh. It then takes a mask and kv_index, but no HSTU.
  Gradients gradients = Gradients::kAll;
};

// From the narrowest heads to the widest.
std::span<const KernelConfig> Configs(DType dtype);
// The launches for heads wider than those, in their order.
std::span<const KernelConfig> WideConfigs(DType dtype);

// Before the main kernel: writes the statistics and any readers, and clears any dq_accum and
// schedule.claimed, which holds a count for each launch.
Status LaunchPreprocess(const Args& args, const KernelConfig& config, Stream* stream);
// After it: scales and rounds dq_accum into dq.
Status LaunchPostprocess(const Args& args, const TileShape& shape, Stream* stream);

}  // namespace kernelserve::attention::fmha::backward
