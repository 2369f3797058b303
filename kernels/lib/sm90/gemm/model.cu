// The time that a dense GEMM takes with a given tiling.
#include <algorithm>
#include <utility>

#include "kernels/lib/sm90/gemm/tiling.h"

namespace kernelserve::sm90::gemm {
namespace {

// The model counts clock cycles. Its constants are fitted to an H100.
constexpr double kCyclesPerSecond = 1.7e9;
constexpr double kRequestCycles = 2.3;  // TMA asks L2 for one cache line at a time.
constexpr double kMinBlockCycles = 150;
constexpr double kTileCycles = 1000;
constexpr double kSubtileCycles = 600;  // Of the last tile, whose stores nothing hides.
constexpr double kLaunchCycles = 11000;
constexpr double kClusterCycles = 100;  // Per block.
constexpr double kSplitCycles = 8000;
constexpr double kSplitBytesPerCycle = 1000;

// The cache lines that a tile's row touches on average, when stored lines hold this many 16-bit
// values.
double RequestsPerRow(int64_t length) {
  const int64_t misalignment = length % kBlockK;
  if (misalignment == 0 || length % 8 != 0) return 1;  // The latter are repacked.
  return 2 - static_cast<double>(misalignment & -misalignment) / kBlockK;
}

// One k-block of one tile.
double BlockCycles(const ProblemShape& shape, const Tiling& tiling, const TileGrid& grid) {
  const double rows = std::min<int64_t>(grid.rows, kTileRows);
  const double columns = std::min<int64_t>(grid.columns, tiling.width);
  const int consumers = rows > kConsumerRows ? 2 : 1;
  const double mma = consumers * 2 * tiling.width;
  // Shared memory moves a row per cycle: in from TMA, and out to each consumer.
  const double shared = rows + columns + consumers * (kConsumerRows + tiling.width);
  const int halves = shape.element_bytes / 2;
  double a = RequestsPerRow(halves * (shape.trans_a ? shape.m : shape.k));
  double b = RequestsPerRow(halves * (shape.trans_b ? shape.k : shape.n));
  if (tiling.swapped) std::swap(a, b);
  const double requests = a * rows / tiling.cluster_columns() + b * columns / tiling.cluster_rows();
  // Even below its limit, traffic costs power and latency.
  return std::max({mma, shared, kRequestCycles * requests, kMinBlockCycles}) + 0.05 * requests;
}

}  // namespace

double ModelSeconds(const ProblemShape& shape, const Tiling& tiling, const Capacity& device) {
  const TileGrid grid = TileGrid::Of(shape, tiling, device);
  const double waves = CeilDiv(grid.items, grid.clusters);
  const double work =
      waves * (grid.split_k_blocks * BlockCycles(shape, tiling, grid) + kTileCycles);
  const double operand_bytes =
      1.0 * shape.element_bytes * shape.batch * (shape.m + shape.n) * shape.k;
  const double memory = operand_bytes / (0.85 * device.bytes_per_second) * kCyclesPerSecond;
  double cycles = std::max(work, memory) + 0.15 * std::min(work, memory);
  cycles += kLaunchCycles + kClusterCycles * tiling.cluster_size +
            kSubtileCycles * CeilDiv(tiling.width, kConsumerRows);
  if (grid.splits > 1) cycles += kSplitCycles + PartialBytes(shape, grid) / kSplitBytesPerCycle;
  return cycles / kCyclesPerSecond;
}

}  // namespace kernelserve::sm90::gemm
