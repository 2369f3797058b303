// moe.sm90: the first GEMM gathers its tokens and applies the activation, so neither a sorted
// copy of x nor the gate and up projections reach memory. Only experts with tokens get tiles, and
// the others' weights are never read.
#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/mxfp8/sm90/gemm.cuh"
#include "kernels/lib/sm90/gemm/tiling.h"
#include "kernels/ops/moe/layer.h"
#include "kernels/ops/moe/sm90/gated_store.cuh"
#include "kernels/ops/moe/sm90/gather_loader.cuh"
#include "kernels/ops/mxfp8/op.h"

namespace kernelserve::sm90::gemm::experts {
namespace {

using enum moe::Input;

template <bool kScaled, int kPanels>
using GatedGemm =
    Gemm<GroupedScheduler, GatherLoader<kScaled, kPanels>,
         AfterGather<std::conditional_t<kScaled, ScaledDispatcher<kPanels>, SmemDispatcher<false>>>,
         std::conditional_t<kScaled, RedoEpilogue<kWidest<kPanels>>, NoEpilogue>,
         GatedStore<kWidest<kPanels>>>;

// Of the first GEMM's tiles.
constexpr std::array<int, 5> kWidths = {32, 64, 128, 192, 256};

__global__ void ListTokensKernel(int pairs, int choices, const int64_t* __restrict__ rows,
                                 int* __restrict__ tokens) {
  for (int64_t pair = gpu::GlobalThread(); pair < pairs; pair += gpu::GridThreads()) {
    if (rows[pair] != moe::kNoRow) tokens[rows[pair]] = static_cast<int>(pair) / choices;
  }
}

// One of the two weights.
struct Weights {
  int values;  // Inputs.
  int scales;
  bool scaled;
  mxfp8::Layout layout;
  int64_t packed_at;

  static Weights Of(const Problem& problem, int values, int scales, BufferLayout& packed) {
    const mxfp8::Layout layout = mxfp8::LayoutOf(problem, values);
    const bool scaled = problem.has_input(scales);
    return {values, scales, scaled, layout, packed.Add(scaled ? PackedScaleBytes(layout) : 0)};
  }

  grouped::Params ShapeFor(const moe::Params& params) const {
    return {.groups = layout.matrices,
            .rows = params.pairs(),
            .n = layout.rows,
            .k = layout.k,
            .dtype = params.dtype,
            .out_dtype = params.dtype,
            .index_dtype = DType::kI64};
  }

  mxfp8::InputOperand Given(const LaunchArgs& args) const {
    return {layout, args.inputs[values], args.inputs[scales]};
  }

  void* Packed(const LaunchArgs& args) const {
    return static_cast<std::byte*>(args.packed) + packed_at;
  }

  Status Pack(int gate_rows, const LaunchArgs& args) const {
    return scaled ? LaunchPackScales(Given(args), gate_rows, Packed(args), args.stream) : Status();
  }
};

struct Launcher {
  moe::Params params;
  moe::Workspace buffers;
  Weights gate_up;
  Weights down;
  GroupedGrid gate_up_grid;
  GroupedGrid down_grid;                     // For MXFP8 weights.
  std::optional<moe::Projection> down_call;  // For others.
  int64_t tokens_at;
  int64_t gemms_at;  // The two GEMMs use this part of the workspace in turn.

  Status operator()(const LaunchArgs& args) const {
    const moe::Buffers b = buffers.Bind(args);
    KS_RETURN_IF_ERROR(moe::SortOnGpu(params, b, args));
    KS_RETURN_IF_ERROR(gpu::Launch(ListTokensKernel, gpu::StridingGrid(params.pairs()), args.stream,
                                   params.pairs(), params.choices, b.rows,
                                   args.workspace_at<int>(tokens_at)));
    const auto scaled = [&]<int kPanels>() { return LaunchGateUp<true, kPanels>(b, args); };
    KS_RETURN_IF_ERROR(gate_up.scaled ? WithPanels(gate_up_grid.width, scaled)
                                      : LaunchGateUp<false, 1>(b, args));
    KS_RETURN_IF_ERROR(LaunchDown(b, args));
    return moe::CombineOnGpu(params, b, args);
  }

  template <bool kScaled, int kPanels>
  Status LaunchGateUp(const moe::Buffers& b, const LaunchArgs& args) const {
    const GroupedGrid& grid = gate_up_grid;
    const grouped::GroupTable table = grid.TableAt(args.workspace_at<void>(gemms_at));
    const int* const tokens = args.workspace_at<int>(tokens_at);
    const auto hidden = static_cast<int>(params.hidden);
    const auto inner = static_cast<int>(params.inner);
    KS_ASSIGN_OR_RETURN(const auto weights, WeightLoader<kScaled, true, kPanels>::Make(
                                                args.inputs[kGateUp], gate_up.Packed(args),
                                                gate_up.layout, grid.ReadsWeightsOnce()));
    const auto launch = [&](StageLayout layout, auto dispatcher, auto epilogue) -> Status {
      const GatedGemm<kScaled, kPanels> kernel = {
          .loader = {weights, static_cast<const uint8_t*>(b.x), tokens, 2U * hidden},
          .destination = {static_cast<uint16_t*>(b.activations), inner,
                          params.dtype == DType::kF16},
          .layout = layout,
          .cluster_size = 1,
          .dispatcher = {dispatcher},
          .scheduler = grid.Scheduler(table, kPanels),
          .epilogue = epilogue};
      KS_RETURN_IF_ERROR(grouped::LaunchFillTable(grid.params, b.sizes, table, args));
      return LaunchGemm(kernel, grid.clusters(), true, args.stream);
    };
    if constexpr (kScaled) {
      const mxfp8::ExactGemm given = {{{1, params.tokens, hidden}, b.x}, gate_up.Given(args)};
      return launch(ScaledStages(grid.width),
                    ScaledDispatcher<kPanels>(gate_up.Packed(args), gate_up.layout),
                    RedoEpilogue<kWidest<kPanels>>{given, hidden, table, tokens, inner});
    } else {
      return launch(StageLayout::For(kTileRows, grid.width),
                    SmemDispatcher<false>(params.dtype, Major::kK, Major::kK), NoEpilogue());
    }
  }

  Status LaunchDown(const moe::Buffers& b, const LaunchArgs& args) const {
    if (down_call) return down_call->Launch(args, b.activations, b.sizes, b.hidden, gemms_at);
    const mxfp8::ExactGemm given = {{{1, params.pairs(), params.inner}, b.activations},
                                    down.Given(args)};
    return LaunchScaledGrouped(down_grid, {given, b.activations, down.Packed(args), b.hidden},
                               b.sizes, args.workspace_at<void>(gemms_at), args);
  }

  double GemmSeconds() const {
    const auto seconds = [](const GroupedGrid& grid, bool scaled) {
      return grid.EstimatedSeconds() + (scaled ? RedoSeconds(grid.params, grid.clusters()) : 0);
    };
    return seconds(gate_up_grid, gate_up.scaled) + seconds(down_grid, down.scaled);
  }
};

Result<GroupedGrid> PlanGateUp(const grouped::Params& shape, int sms, const std::string& config) {
  int width = GroupedGrid::WidthFor(shape);
  for (const int named : kWidths) {
    if (config == Tiling{named}.Name()) width = named;
  }
  const GroupedGrid grid = {shape, width, false, sms};
  KS_RETURN_IF_ERROR(grid.Check());
  return grid;
}

Result<Plan> PlanMoe(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  KS_RETURN_IF_ERROR(moe::DeclineOptions(problem));
  const moe::Params params = moe::ParamsOf(problem);
  BufferLayout packed;
  const Weights gate_up = Weights::Of(problem, kGateUp, kGateUpScale, packed);
  const Weights down = Weights::Of(problem, kDown, kDownScale, packed);
  const bool scaled = gate_up.scaled || down.scaled;
  if (params.dtype != DType::kBF16 && (scaled || params.dtype != DType::kF16)) {
    return Decline("it needs bf16 input, or f16 with f16 weights");
  }
  if (params.hidden % 8 != 0 || params.inner % 8 != 0) {
    return Decline("it needs H and I that are multiples of 8");
  }
  KS_ASSIGN_OR_RETURN(const GroupedGrid gate_up_grid,
                      PlanGateUp(gate_up.ShapeFor(params), device.processors, options.config));
  const GroupedGrid down_grid = ScaledGrid(down.ShapeFor(params), device.processors);
  KS_RETURN_IF_ERROR(down_grid.Check());

  const moe::Workspace buffers(params, moe::Workspace::kWithoutGateUp);
  BufferLayout workspace;
  workspace.Add(buffers.bytes());
  const int64_t tokens_at = workspace.Add(params.pairs() * sizeof(int));
  std::optional<moe::Projection> down_call;
  if (!down.scaled) {
    KS_ASSIGN_OR_RETURN(down_call,
                        moe::PlanProjection(problem, kDown, kDownScale, device,
                                            options.workspace_limit - workspace.bytes()));
  }
  const int64_t gemms_at =
      workspace.Add(std::max(grouped::GroupTable::Bytes(params.experts),
                             down_call ? down_call->call.workspace_bytes() : 0));
  const Launcher launcher = {params,    buffers,   gate_up,   down,    gate_up_grid,
                             down_grid, down_call, tokens_at, gemms_at};
  Plan plan = {.config = Tiling{gate_up_grid.width}.Name(),
               .workspace_bytes = workspace.bytes(),
               .estimated_seconds = launcher.GemmSeconds() + moe::GpuStepSeconds(params, device) +
                                    EstimateSeconds({.bytes = 2.0 * workspace.bytes()}, device, 1),
               .launch = launcher};
  if (!scaled) return plan;
  plan.packing = {.inputs = {kGateUp, kDown, kGateUpScale, kDownScale},
                  .key = problem.GetString("sf_layout"),
                  .bytes = packed.bytes(),
                  .pack = [=](const LaunchArgs& args) -> Status {
                    KS_RETURN_IF_ERROR(gate_up.Pack(params.inner, args));
                    return down.Pack(0, args);
                  }};
  return plan;
}

std::vector<std::string> ConfigNames() {
  std::vector<std::string> names;
  for (const int width : kWidths) names.push_back(Tiling{width}.Name());
  return names;
}

const bool kRegistered = gpu::RegisterSm90Kernel(
    "moe",
    "Two persistent GEMMs, with the gather and the activation fused into the first, on "
    "16-bit or MXFP8 weights.",
    PlanMoe, ConfigNames());

}  // namespace
}  // namespace kernelserve::sm90::gemm::experts
