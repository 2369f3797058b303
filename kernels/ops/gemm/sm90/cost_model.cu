#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <utility>

#include "kernels/ops/gemm/cublaslt.h"
#include "kernels/ops/gemm/sm90/cost_model.h"

namespace kernelserve::sm90::gemm {
namespace {

constexpr std::array<Tiling, 7> kNamedTilings = {{
    {256, 2},
    {256, 1},
    {192, 2, Multicast::kA},
    {128, 1},
    {64, 1},
    {208, 4, Multicast::kB, true},
    {32, 1, Multicast::kB, true, 4},
}};

// In TF32 only operand A can be MN-major. If both inputs are, the smaller becomes B, through a
// transposed copy.
std::optional<bool> RequiredSwap(const op::Params& params) {
  if (params.dtype != DType::kF32 || (!params.trans_a && params.trans_b)) return std::nullopt;
  return params.trans_a && !params.trans_b ? params.m < params.n : !params.trans_b;
}

int WidthStep(const op::Params& params) {
  if (params.dtype == DType::kF32) return kTf32WidthStep;
  return !params.trans_a && params.trans_b ? kWidthStep : kCoarseWidthStep;
}

// Keeps the fastest of the tilings that it is offered.
class Search {
 public:
  Search(const op::Params& params, const Capacity& device, int64_t workspace_limit)
      : params_(params), device_(device), workspace_limit_(workspace_limit) {}

  // Tries a tile in each kind of cluster, with k whole and split.
  void OfferTile(int width, bool swapped) {
    for (const int size : {1, 2, 4}) {
      if (device_.Clusters(size) == 0) continue;
      Offer({width, size, Multicast::kB, swapped});
      if (size > 1) Offer({width, size, Multicast::kA, swapped});
    }
  }

  const Tiling& best() const { return best_; }

 private:
  void Offer(Tiling tiling) {
    Compare(tiling);
    // Splits pay only while they put idle multiprocessors to work.
    const TileGrid grid = TileGrid::Of(ShapeOf(params_), tiling, device_);
    tiling.splits = std::min(device_.Clusters(tiling.cluster_size) / grid.items, grid.k_blocks);
    if (tiling.splits > 1 &&
        PartialBytes(ShapeOf(params_), TileGrid::Of(ShapeOf(params_), tiling, device_)) <=
            workspace_limit_) {
      Compare(tiling);
    }
  }

  void Compare(const Tiling& tiling) {
    const double seconds = ModelSeconds(ShapeOf(params_), tiling, device_);
    if (seconds >= least_) return;
    best_ = tiling;
    least_ = seconds;
  }

  const op::Params& params_;
  const Capacity& device_;
  int64_t workspace_limit_;
  Tiling best_;
  double least_ = std::numeric_limits<double>::infinity();
};

}  // namespace

bool RivalsLibrary(const op::Params& params, int processors) {
  const std::optional<LtAddend> addend = op::FusedAddend(params);
  if (!addend) return true;  // It would need a second pass.
  const int64_t a_length = params.trans_a ? params.m : params.k;
  const int64_t b_length = params.trans_b ? params.k : params.n;
  // It gives up TMA when a row is not a multiple of 16 bytes, and repacking costs far less.
  const int chunk = 16 / SizeOf(params.dtype);
  const bool unaligned = a_length % chunk != 0 || b_length % chunk != 0 || params.n % chunk != 0;
  const double volume = 1.0 * params.batch * params.m * params.n * params.k;
  const bool large = std::min({params.m, params.n, params.k}) >= 512 && volume >= 1e9;
  if (unaligned && large) return true;
  // In TF32 the two are level, except where neither operand is K-major.
  if (params.dtype == DType::kF32)
    return large && volume >= 3e9 && params.trans_a && !params.trans_b;
  // It is quicker to start, to add c and to store f32, and has more tiles to fit odd sizes with.
  if (params.k < 2048 || addend != LtAddend::kNone || params.out_dtype != params.dtype ||
      a_length % kBlockK != 0 || b_length % kBlockK != 0) {
    return false;
  }
  // One operand streams past the other, for long enough and with no need to split K.
  const auto [few, many] = std::minmax(params.m, params.n);
  if (few <= kTileRows) return params.k >= 4096 && many >= std::max<int64_t>(4096, 48 * few);
  // Several well-filled waves, in which this kernel hides its stores. A long K leaves less to hide.
  const double least_fill = params.k > 4096 ? 0.95 : 0.9;
  const int64_t tiles = params.batch * CeilDiv(params.m, kTileRows) * CeilDiv(params.n, kMaxWidth);
  const int64_t waves = CeilDiv(tiles, processors);
  return waves >= 3 && volume / params.k >= least_fill * waves * processors * kTileRows * kMaxWidth;
}

std::vector<std::string> TilingNames() {
  std::vector<std::string> names;
  for (const Tiling& tiling : kNamedTilings) names.push_back(tiling.Name());
  return names;
}

Tiling ChooseTiling(const op::Params& params, const Capacity& device, const PlanOptions& options) {
  const std::optional<bool> swap = RequiredSwap(params);
  if (!options.config.empty()) {
    for (Tiling tiling : kNamedTilings) {
      if (tiling.Name() != options.config) continue;
      tiling.swapped = swap.value_or(tiling.swapped);
      return tiling;
    }
  }
  Search search(params, device, options.workspace_limit);
  const int step = WidthStep(params);
  for (const bool swapped : {false, true}) {
    if (swapped != swap.value_or(swapped)) continue;
    const int64_t columns = swapped ? params.m : params.n;
    for (int width = kMaxWidth; width > 0; width -= step) {
      // A narrower tile that needs no more of them is always better.
      if (width > step && CeilDiv(columns, width - step) == CeilDiv(columns, width)) continue;
      search.OfferTile(width, swapped);
    }
  }
  return search.best();
}

}  // namespace kernelserve::sm90::gemm
