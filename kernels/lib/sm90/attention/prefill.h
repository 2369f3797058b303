// What the host and the device sides of the Hopper prefill kernel agree on.
#pragma once

#include <span>

#include "kernels/backends/sections.h"
#include "kernels/lib/attention/mask_blocks.cuh"
#include "kernels/lib/sm90/attention/pointwise.h"
#include "kernels/lib/sm90/attention/tile_scheduler.h"
#include "kernels/lib/sm90/attention/token_map.h"

namespace kernelserve::attention::fmha::prefill {

// The compile-time sizes of one kernel. Smaller heads are filled up with zeros as they load.
struct TileShape {
  int head_dim;
  // Wider values are computed in slices, each a task of its own. With 0, the kernel only shows the
  // scores to its score function.
  int value_dim;
  int warpgroups;  // Consumer warpgroups.
  int keys;        // In one key tile.
  int stages;      // Tiles of K, and of V, in shared memory.
  bool q_in_registers;
  bool skips = false;  // Whether it goes by Args::mask_blocks.

  KS_HOST_DEVICE constexpr int rows() const { return warpgroups * kWarpgroupRows; }
  KS_HOST_DEVICE constexpr int threads() const { return (warpgroups + 1) * 128; }
};

struct Args {
  TokenMap q, k, v;
  Params p;
  TileSchedule schedule;
  // The scale is applied once: to each score if `scale_first`, or else inside the exponential.
  bool scale_first;
  float early_scale;  // Divided by the softcap, if there is one.
  float late_scale;
  bool even_mask_rows;  // Whether the mask's rows have an even length.
  // If present: how many of each sequence's last queries lie past the end of its diagonal.
  IndexArray num_targets;
  Pointwise pointwise;
  SectionCounters* counters = nullptr;
  MaskBlocks mask_blocks{Params()};
  float2* statistics = nullptr;  // For a score function's own use, laid out like lse.
};

struct KernelConfig {
  TileShape shape;
  void (*kernel)(Args);
  int shared_bytes;
  int teraflops;  // On long sequences; only compared between shapes for the same heads.
};

// The same shapes for both dtypes, from the narrowest heads to the widest.
std::span<const KernelConfig> BFloat16Configs();
std::span<const KernelConfig> HalfConfigs();

inline std::span<const KernelConfig> SoftmaxConfigs(DType dtype) {
  return dtype == DType::kF16 ? HalfConfigs() : BFloat16Configs();
}

}  // namespace kernelserve::attention::fmha::prefill
