// fused_linear.sm90: a call of rms_norm, and then the Hopper GEMM with x as A and the weights as B.
// With a gate, a tile has a gate's rows and their partners side by side, so only their product
// reaches memory.
#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "kernels/core/registry.h"
#include "kernels/lib/inner_call.h"
#include "kernels/lib/sm90/gemm/loader.cuh"
#include "kernels/lib/sm90/gemm/mma.cuh"
#include "kernels/lib/sm90/gemm/scheduler.cuh"
#include "kernels/ops/fused_linear/op.h"
#include "kernels/ops/fused_linear/sm90/linear_store.cuh"

namespace kernelserve::sm90::gemm::linear {
namespace {

using fused_linear::Params;
using enum fused_linear::Input;

struct LinearLoader : TmaLoader<kBlockK> {
  bool gated;

  template <typename Storage>
  __device__ __forceinline__ void Load(int warp, const WorkTile& tile, const StageLayout& layout,
                                       Storage& shared, PipelineState& state) const {
    if (warp == 0 || !gated) return TmaLoader::Load(warp, tile, layout, shared, state);
    LoadOperand<kBlockK, 1, true>(b, {tile.column, tile.columns, 0, layout.a_bytes}, tile, layout,
                                  shared, state);
  }
};

// The residual is in the registers that a thread's share of the bias would need. So the eight
// quads of a warp, which all have the same columns, each load an eighth of it.
struct BiasEpilogue {
  static constexpr int kQuads = kWarpSize / 4;
  static constexpr int kWords = kMaxWidth / 2 / kWarpSize;

  const uint16_t* bias;  // May be null.
  int gate_rows;         // For StoredRow.
  bool f16;

  // The pair of columns in word i of this lane, or null past the tile's end.
  __device__ const uint32_t* Pair(const WarpgroupTile& wg_tile, int i) const {
    const int column = 2 * (i * kWarpSize + LaneIndex());
    if (column >= wg_tile.columns) return nullptr;
    return reinterpret_cast<const uint32_t*>(bias + StoredRow(wg_tile.column + column, gate_rows));
  }

  __device__ __forceinline__ void Prefetch(const WarpgroupTile& wg_tile) const {
    if (bias == nullptr) return;
    const uint32_t* const pair = Pair(wg_tile, threadIdx.x / kWarpSize % kWords);
    if (pair != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(pair));
  }

  __device__ __forceinline__ void Apply(Accumulators& accum, const WarpgroupTile& wg_tile) const {
    if (bias == nullptr) return;
    uint32_t words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t* const pair = Pair(wg_tile, i);
      words[i] = pair != nullptr ? *pair : 0;
    }
#pragma unroll
    for (int i = 0; i < kAccumulators / 4; ++i) {
      const uint32_t word = __shfl_sync(~0U, words[i / kQuads], i % kQuads * 4 + LaneIndex() % 4);
      const float2 pair = f16 ? gpu::Unpack2<gpu::Half>(word) : gpu::Unpack2<gpu::BFloat16>(word);
#pragma unroll
      for (int j = 0; j < 4; ++j) accum[4 * i + j] += j % 2 == 0 ? pair.x : pair.y;
    }
  }
};

using LinearGemm =
    Gemm<DenseScheduler, LinearLoader, SmemDispatcher<false>, BiasEpilogue, LinearStore>;

// Each of two blocks that share a tile of weights then loads whole groups of StoredRow.
constexpr int kLinearWidthStep = 32;
constexpr std::array<Tiling, 5> kTilings = {
    {{256, 2}, {256, 1}, {192, 2, Multicast::kA}, {128, 1}, {96, 2}}};

ProblemShape ShapeOf(const Params& p) { return {.m = p.rows, .n = p.weight_rows(), .k = p.k}; }

Capacity CapacityOf(const DeviceInfo& device) {
  return {device.processors, 0, device.bytes_per_second};
}

Status CheckProblem(const Params& p) {
  if (p.dtype == DType::kF32 || p.out_dtype != p.dtype) {
    return Decline("it needs input and output that are both f16, or both bf16");
  }
  if (p.rows == 0 || p.n == 0 || p.k == 0 || p.n % 8 != 0 || p.k % 8 != 0) {
    return Decline("it needs rows, and N and K that are multiples of 8");
  }
  if (std::max({p.rows, p.weight_rows(), p.k}) > kMaxExtent) {
    return Decline("it needs sizes of at most ", kMaxExtent);
  }
  return p.gated() && p.has_residual ? Decline("it takes a gate or a residual, but not both")
                                     : Status();
}

// The tiling that `config` names, or else the fastest by the model.
Tiling ChooseTiling(const ProblemShape& shape, const Capacity& device, const std::string& config) {
  const auto named = std::ranges::find(kTilings, config, &Tiling::Name);
  if (named != kTilings.end()) return *named;
  std::vector<Tiling> tilings;
  for (int width = kMaxWidth; width > 0; width -= kLinearWidthStep) {
    tilings.push_back({width, 1});
    if (device.Clusters(2) > 0)
      tilings.insert(tilings.end(), {{width, 2}, {width, 2, Multicast::kA}});
  }
  return std::ranges::min(
      tilings, {}, [&](const Tiling& tiling) { return ModelSeconds(shape, tiling, device); });
}

struct Launcher {
  Params p;
  Tiling tiling;
  TileGrid grid;
  std::optional<InnerCall> norm;  // Its result starts the workspace.
  int64_t norm_workspace_at;

  Result<LinearLoader> MakeLoader(const void* x, const void* weight) const {
    const bool read_once = grid.grid_rows == 1;
    const int x_sharers = tiling.cluster_columns();
    const int weight_sharers = tiling.cluster_rows();
    KS_ASSIGN_OR_RETURN(const TmaOperand a,
                        TmaOperand::Make(x, {Major::kK, p.rows, p.k}, kTileRows / x_sharers,
                                         x_sharers, L2Hint::kNormal, Fetch::kOneLine));
    const auto make = p.gated() ? TmaOperand::MakeGated : TmaOperand::Make;
    KS_ASSIGN_OR_RETURN(const TmaOperand b, make(weight, {Major::kK, p.weight_rows(), p.k},
                                                 tiling.width / weight_sharers, weight_sharers,
                                                 read_once ? L2Hint::kEvictFirst : L2Hint::kNormal,
                                                 read_once ? Fetch::kTwoLines : Fetch::kOneLine));
    return LinearLoader{{a, b}, p.gated()};
  }

  Status operator()(const LaunchArgs& args) const {
    void* x = args.inputs[kX];
    KS_ASSIGN_OR_RETURN(const LinearLoader loader,
                        MakeLoader(norm ? args.workspace : x, args.inputs[kWeight]));
    KS_ASSIGN_OR_RETURN(const Destination out,
                        Destination::Make(args.outputs[0], p.dtype, 1, p.rows, p.n, false));
    const LinearGemm kernel = {
        .loader = loader,
        .destination = {out, static_cast<const uint16_t*>(args.inputs[kResidual]), p.gate},
        .layout = StageLayout::For(kTileRows, tiling.width),
        .cluster_size = tiling.cluster_size,
        .dispatcher = {p.dtype, Major::kK, Major::kK},
        .scheduler = DenseScheduler::For(ShapeOf(p), tiling, grid),
        .epilogue = {static_cast<const uint16_t*>(args.inputs[kBias]),
                     p.gated() ? static_cast<int>(p.n) : 0, p.dtype == DType::kF16}};
    if (norm) {
      KS_RETURN_IF_ERROR(
          norm->Launch(args, {x, args.inputs[kNormWeight]}, args.workspace, norm_workspace_at));
    }
    return LaunchGemm(kernel, grid.clusters, true, args.stream);
  }
};

Result<Plan> PlanLinear(const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& options) {
  const Params p = fused_linear::ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckProblem(p));
  const Capacity capacity = CapacityOf(device);
  const Tiling tiling = ChooseTiling(ShapeOf(p), capacity, options.config);
  Launcher launcher = {p, tiling, TileGrid::Of(ShapeOf(p), tiling, capacity)};
  KS_RETURN_IF_ERROR(CheckGrid(ShapeOf(p), launcher.grid));
  Plan plan = {.config = tiling.Name(),
               .estimated_seconds = 2 * ModelSeconds(ShapeOf(p), tiling, capacity)};
  if (p.has_norm) {
    const TensorSpec& x = problem.input(kX);
    launcher.norm_workspace_at = RoundUp(x.bytes(), kAlignment);
    KS_ASSIGN_OR_RETURN(
        launcher.norm,
        InnerCall::Make("rms_norm", {{"x", x}, {"weight", problem.input(kNormWeight)}},
                        {{"eps", problem.GetFloat("eps")}}, device,
                        options.workspace_limit - launcher.norm_workspace_at));
    plan.workspace_bytes = launcher.norm_workspace_at + launcher.norm->workspace_bytes();
    plan.estimated_seconds += launcher.norm->estimated_seconds();
  }
  plan.launch = launcher;
  return plan;
}

// This kernel goes first where it saves a pass over the result, or where several waves of wide
// tiles keep the card busy. Otherwise gemm's kernels are the faster: they can split K and have
// smaller tiles, and in a single wave nothing hides this one's epilogue.
int PriorityFor(const Problem& problem, const DeviceInfo& device) {
  constexpr int kWide = 192;
  constexpr double kLeastFill = 0.85;
  const Params p = fused_linear::ParamsOf(problem);
  if (!CheckProblem(p).ok() || p.gated() || (p.has_bias && p.has_residual)) return kTunedPriority;
  const Tiling tiling = ChooseTiling(ShapeOf(p), CapacityOf(device), "");
  const TileGrid grid = TileGrid::Of(ShapeOf(p), tiling, CapacityOf(device));
  if (grid.items <= grid.clusters) return kPortablePriority - 1;
  const double room = 1.0 * CeilDiv(grid.items, grid.clusters) * device.processors * kTileRows *
                      std::max(tiling.width, kWide);
  return 1.0 * p.rows * p.n >= kLeastFill * room ? kTunedPriority : kPortablePriority - 1;
}

std::vector<std::string> ConfigNames() {
  std::vector<std::string> names;
  for (const Tiling& tiling : kTilings) names.push_back(tiling.Name());
  return names;
}

const bool kRegistered = RegisterKernel({
    .op = "fused_linear",
    .name = "fused_linear.sm90",
    .doc = "The norm, and then a persistent TMA and wgmma kernel with the bias and the gate or the "
           "residual fused.",
    .backend = Backend::kCuda,
    .arch = kArch,
    .priority = kTunedPriority,
    .configs = ConfigNames(),
    .plan = PlanLinear,
    .priority_for = PriorityFor,
});

}  // namespace
}  // namespace kernelserve::sm90::gemm::linear
