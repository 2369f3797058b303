// How a GEMM that dequantises its weights cuts a problem into tiles. They are always operand A.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "kernels/lib/mxfp8/sm90/weights.h"
#include "kernels/lib/sm90/gemm/tiling.h"

namespace kernelserve::sm90::gemm {

inline constexpr std::array<Tiling, 7> kScaledTilings = {{
    {16, 1, Multicast::kB, true},
    {16, 2, Multicast::kB, true},
    {32, 1, Multicast::kB, true, 4},
    {64, 2, Multicast::kB, true},
    {128, 2, Multicast::kB, true},
    {256, 2, Multicast::kB, true},
    {256, 1, Multicast::kB, true},
}};

// A deep stage has as many values as the k-block of a one-byte dtype.
inline TileGrid ScaledTileGrid(ProblemShape shape, const Tiling& tiling, const Capacity& device) {
  shape.element_bytes = PanelsFor(tiling.width) == 1 ? 2 : 1;
  return TileGrid::Of(shape, tiling, device);
}

// In clock cycles, fitted to an H100. It leaves out what all
// tilings have in common, such as reading the weights from memory.
inline double ScaledCycles(const ProblemShape& shape, const Tiling& tiling,
                           const Capacity& device) {
  constexpr double kStageCycles = 280;
  constexpr double kDequantizeCycles = 280;  // Of a panel.
  constexpr double kTileCycles = 1500;
  constexpr double kSplitCycles = 8000;
  constexpr double kSplitBytesPerCycle = 1000;
  const TileGrid grid = ScaledTileGrid(shape, tiling, device);
  // A warpgroup's work on its fragments hides only the other's MMAs.
  const double alone =
      kStageCycles + PanelsFor(tiling.width) * (kDequantizeCycles + 2 * tiling.width);
  const double requests = kTileRows + 1.0 * tiling.width / tiling.cluster_size;
  const double block = std::max(alone, 4.0 * tiling.width) + 0.05 * requests;
  const double waves = CeilDiv(grid.items, grid.clusters);
  const double adding =
      grid.splits > 1 ? kSplitCycles + PartialBytes(shape, grid) / kSplitBytesPerCycle : 0;
  return waves * (grid.split_k_blocks * block + kTileCycles) + adding + 100 * tiling.cluster_size;
}

// The tiling that `config` names, or else the fastest by ScaledCycles. Above kDeepWidth, widths
// go in steps of `wide_step`.
inline Tiling ChooseScaledTiling(const ProblemShape& shape, const Capacity& device,
                                 const std::string& config, int64_t partials_limit,
                                 int wide_step = kWidthStep) {
  for (const Tiling& tiling : kScaledTilings) {
    if (tiling.Name() == config) return tiling;
  }
  Tiling best = kScaledTilings[0];
  const auto offer = [&](const Tiling& tiling) {
    if (PartialBytes(shape, ScaledTileGrid(shape, tiling, device)) <= partials_limit &&
        ScaledCycles(shape, tiling, device) < ScaledCycles(shape, best, device)) {
      best = tiling;
    }
  };
  for (int width = kWidthStep; width <= kMaxWidth;
       width += width < kDeepWidth ? kWidthStep : wide_step) {
    for (int size = 1; size <= std::min(2, device.processors); ++size) {
      Tiling tiling = {width, size, Multicast::kB, true};
      offer(tiling);
      const TileGrid grid = ScaledTileGrid(shape, tiling, device);
      tiling.splits = std::min(device.Clusters(size) / grid.items, grid.k_blocks);
      if (tiling.splits > 1) offer(tiling);
    }
  }
  return best;
}

}  // namespace kernelserve::sm90::gemm
