// How mm_mxfp8.sm90 cuts a problem into tiles. b is always the left operand.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "kernels/ops/gemm/sm90/tiling.h"
#include "kernels/ops/mxfp8/sm90/weights.h"

namespace kernelserve::sm90::matmul {

inline constexpr std::array<Tiling, 7> kScaledTilings = {{
    {16, 1, Share::kRight, true},
    {16, 2, Share::kRight, true},
    {32, 1, Share::kRight, true, 4},
    {64, 2, Share::kRight, true},
    {128, 2, Share::kRight, true},
    {256, 2, Share::kRight, true},
    {256, 1, Share::kRight, true},
}};

// A deep stage has as many values as the k-block of a one-byte dtype.
inline TileGrid ScaledTileGrid(gemm::Params params, const Tiling& tiling, const Capacity& device) {
  params.dtype = PanelsFor(tiling.width) == 1 ? DType::kBF16 : DType::kE4M3;
  return TileGrid::Of(params, tiling, device);
}

// In clock cycles, fitted to an H100. It leaves out what all
// tilings have in common, such as reading the weights from memory.
inline double ScaledCycles(const gemm::Params& params, const Tiling& tiling,
                           const Capacity& device) {
  constexpr double kStageCycles = 280;
  constexpr double kDequantizeCycles = 280;  // Of a panel.
  constexpr double kTileCycles = 1500;
  constexpr double kSplitCycles = 8000;
  constexpr double kSplitBytesPerCycle = 1000;
  const TileGrid grid = ScaledTileGrid(params, tiling, device);
  // A warpgroup's work on its fragments hides only the other's MMAs.
  const double alone =
      kStageCycles + PanelsFor(tiling.width) * (kDequantizeCycles + 2 * tiling.width);
  const double requests = kTileRows + 1.0 * tiling.width / tiling.cluster_size;
  const double block = std::max(alone, 4.0 * tiling.width) + 0.05 * requests;
  const double waves = CeilDiv(grid.items, grid.clusters);
  const double adding =
      grid.splits > 1 ? kSplitCycles + PartialBytes(params, grid) / kSplitBytesPerCycle : 0;
  return waves * (grid.split_k_blocks * block + kTileCycles) + adding + 100 * tiling.cluster_size;
}

// The tiling that `config` names, or else the fastest by ScaledCycles.
inline Tiling ChooseScaledTiling(const gemm::Params& params, const Capacity& device,
                                 const std::string& config, int64_t partials_limit) {
  for (const Tiling& tiling : kScaledTilings) {
    if (tiling.Name() == config) return tiling;
  }
  Tiling best = kScaledTilings[0];
  const auto offer = [&](const Tiling& tiling) {
    if (PartialBytes(params, ScaledTileGrid(params, tiling, device)) <= partials_limit &&
        ScaledCycles(params, tiling, device) < ScaledCycles(params, best, device)) {
      best = tiling;
    }
  };
  for (int width = kWidthStep; width <= kMaxWidth; width += kWidthStep) {
    for (int size = 1; size <= std::min(2, device.processors); ++size) {
      Tiling tiling = {width, size, Share::kRight, true};
      offer(tiling);
      const TileGrid grid = ScaledTileGrid(params, tiling, device);
      tiling.splits = std::min(device.Clusters(size) / grid.items, grid.k_blocks);
      if (tiling.splits > 1) offer(tiling);
    }
  }
  return best;
}

}  // namespace kernelserve::sm90::matmul
