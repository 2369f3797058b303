#include <algorithm>
#include <array>

#include "kernels/ops/gemm/sm90/tiling.h"

namespace kernelserve::sm90::matmul {
namespace {

constexpr std::array<Tiling, 7> kNamedTilings = {{
    {256, Share::kRight},
    {256, Share::kNone},
    {192, Share::kRight},
    {128, Share::kLeft},
    {64, Share::kLeft},
    {208, Share::kRight, true},
    {32, Share::kNone, true, 4},
}};

// The model counts clock cycles.
constexpr double kCyclesPerSecond = 1.7e9;
constexpr double kLoadBytesPerCycle = 56;  // Into one multiprocessor.
constexpr double kL2BytesPerCycle = 24;    // Out of L2, per multiprocessor of the device.
constexpr double kMinBlockCycles = 250;
constexpr double kTileCycles = 400;
constexpr double kLaunchCycles = 7000;
constexpr double kPairCycles = 300;
constexpr double kReduceCycles = 4000;
constexpr int kValueBytes = 2;

// One k-block of one tile, with every cluster at work.
double BlockCycles(const Tiling& tiling, const TileGrid& grid, const DeviceInfo& device) {
  const double rows = std::min<int64_t>(grid.rows, kTileRows);
  const double width = tiling.width;
  // A narrow MMA waits for shared memory instead.
  const double mma = (rows > kConsumerRows ? 2 : 1) * std::max(2 * width, kConsumerRows + width);
  const double left = rows * kBlockK * kValueBytes;
  const double right = std::min<double>(width, grid.columns) * kBlockK * kValueBytes;
  const double from_l2 = left / (tiling.share == Share::kLeft ? 2 : 1) +
                         right / (tiling.share == Share::kRight ? 2 : 1);
  const double busy = 1.0 * grid.clusters * ClusterSize(tiling.share) / device.processors;
  return std::max({mma, (left + right) / kLoadBytesPerCycle, from_l2 * busy / kL2BytesPerCycle,
                   kMinBlockCycles}) +
         0.05 * from_l2 / kL2BytesPerCycle;
}

// Splits pay only while they put idle multiprocessors to work.
int UsefulSplits(const gemm::Params& params, const Tiling& whole, const DeviceInfo& device) {
  const TileGrid grid = TileGrid::Of(params, whole, device);
  return std::min(device.processors / ClusterSize(whole.share) / grid.items, grid.k_blocks);
}

}  // namespace

std::string Tiling::Name() const {
  std::string name = StrCat(kTileRows, "x", width);
  if (share != Share::kNone) name += share == Share::kRight ? "_pair_m" : "_pair_n";
  if (swapped) name += "_swap";
  if (splits > 1) name += StrCat("_split", splits);
  return name;
}

TileGrid TileGrid::Of(const gemm::Params& params, const Tiling& tiling, const DeviceInfo& device) {
  TileGrid grid = {.rows = tiling.swapped ? params.n : params.m,
                   .columns = tiling.swapped ? params.m : params.n};
  grid.cell_rows = CeilDiv(grid.rows, kTileRows * (tiling.share == Share::kRight ? 2 : 1));
  grid.cell_columns = CeilDiv(grid.columns, tiling.width * (tiling.share == Share::kLeft ? 2 : 1));
  grid.k_blocks = CeilDiv(params.k, kBlockK);
  grid.split_k_blocks = CeilDiv(grid.k_blocks, tiling.splits);
  grid.splits = CeilDiv(grid.k_blocks, grid.split_k_blocks);
  grid.items = grid.splits * params.batch * grid.cell_rows * grid.cell_columns;
  grid.clusters = std::min<int64_t>(grid.items, device.processors / ClusterSize(tiling.share));
  return grid;
}

int64_t PartialBytes(const gemm::Params& params, const TileGrid& grid) {
  if (grid.splits == 1) return 0;
  return grid.splits * params.batch * params.m * params.n * int64_t{sizeof(float)};
}

double ModelSeconds(const gemm::Params& params, const Tiling& tiling, const DeviceInfo& device) {
  const TileGrid grid = TileGrid::Of(params, tiling, device);
  const double waves = CeilDiv(grid.items, grid.clusters);
  double cycles = waves * (grid.split_k_blocks * BlockCycles(tiling, grid, device) + kTileCycles);
  const double factor_bytes = 1.0 * params.batch * (params.m + params.n) * params.k * kValueBytes;
  const double memory_cycles = factor_bytes / (0.85 * device.bytes_per_second) * kCyclesPerSecond;
  cycles = std::max(cycles, memory_cycles) + 0.1 * std::min(cycles, memory_cycles) + kLaunchCycles;
  if (tiling.share != Share::kNone) cycles += kPairCycles;
  if (grid.splits > 1) {
    cycles +=
        kReduceCycles + 3.0 * PartialBytes(params, grid) / device.processors / kL2BytesPerCycle;
  }
  return cycles / kCyclesPerSecond;
}

std::vector<std::string> TilingNames() {
  std::vector<std::string> names;
  for (const Tiling& tiling : kNamedTilings) names.push_back(tiling.Name());
  return names;
}

Tiling ChooseTiling(const gemm::Params& params, const DeviceInfo& device,
                    const PlanOptions& options) {
  if (!options.config.empty()) {
    for (const Tiling& tiling : kNamedTilings) {
      if (tiling.Name() == options.config) return tiling;
    }
  }
  Tiling best;
  double least = ModelSeconds(params, best, device);
  const auto consider = [&](const Tiling& tiling) {
    if (const double seconds = ModelSeconds(params, tiling, device); seconds < least) {
      best = tiling;
      least = seconds;
    }
  };
  const int step = !params.trans_a && params.trans_b ? kWidthStep : kCoarseWidthStep;
  for (const bool swapped : {false, true}) {
    for (int width = kMaxWidth; width > 0; width -= step) {
      for (const Share share : {Share::kNone, Share::kRight, Share::kLeft}) {
        Tiling tiling = {width, share, swapped};
        consider(tiling);
        tiling.splits = UsefulSplits(params, tiling, device);
        if (tiling.splits > 1 &&
            PartialBytes(params, TileGrid::Of(params, tiling, device)) <= options.workspace_limit) {
          consider(tiling);
        }
      }
    }
  }
  return best;
}

}  // namespace kernelserve::sm90::matmul
