// Planning for kernels built on MultiplyTile.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "kernels/core/kernel.h"
#include "kernels/lib/simt/gemm.cuh"

namespace kernelserve::gpu {

template <typename Tile>
std::string TileName() {
  return StrCat(Tile::kRows, "x", Tile::kColumns);
}

// For Kernel::configs.
inline std::vector<std::string> TileNames() {
  return {TileName<LargeTile>(), TileName<SmallTile>()};
}

// The time of `tiles` tiles, padding included, spread over `processors`.
template <typename Tile>
double TileSeconds(int64_t tiles, int64_t k, int processors, const DeviceInfo& device) {
  constexpr double kShareOfPeak = Tile::kQuads > 1 ? 0.6 : 0.35;
  constexpr int64_t kOverheadDepth = 32;  // A tile's start and epilogue, as steps of k.
  const double flops = 2.0 * Tile::kRows * Tile::kColumns *
                       static_cast<double>(RoundUp(k, Tile::kDepth) + kOverheadDepth) *
                       static_cast<double>(CeilDiv(tiles, processors));
  return flops * device.processors / (kShareOfPeak * device.f32_flops_per_second);
}

// The plan_with.operator()<Tile>() of the tile that was asked for, or else of the faster one.
template <typename Large = LargeTile, typename Small = SmallTile, typename PlanWith>
Plan ChooseTile(const PlanOptions& options, const PlanWith& plan_with) {
  Plan large = plan_with.template operator()<Large>();
  Plan small = plan_with.template operator()<Small>();
  large.config = TileName<Large>();
  small.config = TileName<Small>();
  if (!options.config.empty()) return options.config == large.config ? large : small;
  return large.estimated_seconds <= small.estimated_seconds ? large : small;
}

// For a kernel that strides over its tiles.
inline int64_t BlocksFor(int64_t tiles) { return std::clamp<int64_t>(tiles, 1, int64_t{1} << 30); }

}  // namespace kernelserve::gpu
