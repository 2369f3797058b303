// mm_mxfp8.sm90 and grouped_gemm_mxfp8.sm90: gemm.sm90's product with the weights on the left,
// where they are read as bytes and dequantised in the registers. An MXFP8 x is expanded to bf16
// first.
#include <algorithm>
#include <string>
#include <vector>

#include "kernels/backends/inner_call.h"
#include "kernels/core/registry.h"
#include "kernels/ops/gemm/sm90/dense_scheduler.cuh"
#include "kernels/ops/gemm/sm90/product.cuh"
#include "kernels/ops/gemm/sm90/sum_splits.cuh"
#include "kernels/ops/grouped_gemm/scan.h"
#include "kernels/ops/mxfp8/op.h"
#include "kernels/ops/mxfp8/sm90/loaders.cuh"
#include "kernels/ops/mxfp8/sm90/multiply.cuh"
#include "kernels/ops/mxfp8/sm90/passes.cuh"
#include "kernels/ops/mxfp8/sm90/product.cuh"
#include "kernels/ops/mxfp8/sm90/scaled_tiling.h"

namespace kernelserve::sm90::matmul {
namespace {

using mxfp8::ProductParams;
using enum mxfp8::Input;
template <typename Scheduler>
using ScaledProduct = Product<Scheduler, ScaledLoader, ScaledMultiplier, RedoEpilogue>;

constexpr const char* kExpanded = "expanded";
// From here on, a pass over the weights costs less than the narrower tiles do.
constexpr int64_t kExpandedRows = 3072;

struct GroupedConfig {
  const char* name;
  int width;
  bool paired;
};
constexpr std::array<GroupedConfig, 5> kGroupedConfigs = {{{"128x32", 32, false},
                                                           {"128x64", 64, false},
                                                           {"128x128_2x1", 128, true},
                                                           {"128x256", 256, false},
                                                           {"128x256_2x1", 256, true}}};

Result<ScaledLoader> MakeLoader(const ScaledCall& call, int box_rows, int cluster_size,
                                bool read_once) {
  const auto& [x, w] = call.given;
  ScaledLoader loader;
  KS_ASSIGN_OR_RETURN(loader.weights, decltype(loader.weights)::Make(w.values, call.packed_scales,
                                                                     w.layout, read_once));
  KS_ASSIGN_OR_RETURN(
      loader.x, Source::Make(call.x, {Major::kK, x.layout.rows, x.layout.k}, box_rows, cluster_size,
                             L2Hint::kNormal, Fetch::kTwoLines));
  return loader;
}

// What all the plans do with their inputs.
class Inputs {
 public:
  Inputs(const ProductParams& params, const DeviceInfo& device, int sms, BufferLayout& workspace)
      : params_(params),
        x_at_(workspace.Add(params.x_is_quantized ? 2 * params.x.rows * params.x.k : 0)),
        most_blocks_(sms < device.processors ? sms : kBlocksPerProcessor * sms) {}

  int most_blocks() const { return most_blocks_; }

  ScaledCall Bind(const LaunchArgs& args) const {
    return {{{params_.x, args.inputs[kX], args.inputs[kXScale]},
             {params_.w, args.inputs[kW], args.inputs[kWScale]}},
            params_.x_is_quantized ? args.workspace_at<void>(x_at_) : args.inputs[kX],
            args.packed,
            args.outputs[0]};
  }

  // Makes Bind's x, and with `w_out` the weights too. Returns the entries of `misfits` it fills.
  Result<int> Expand(const LaunchArgs& args, void* w_out = nullptr, int* misfits = nullptr) const {
    const ExactProduct given = Bind(args).given;
    const Expansion w = {given.w, w_out};
    const Expansion x = {given.x,
                         params_.x_is_quantized ? args.workspace_at<void>(x_at_) : nullptr};
    const int blocks = std::min<int64_t>(CeilDiv(std::max(w.pieces(), x.pieces()),
                                                 Expansion::kThreads * Expansion::kPiecesPerThread),
                                         most_blocks_);
    KS_RETURN_IF_ERROR(
        gpu::Launch(ExpandKernel, {blocks, Expansion::kThreads}, args.stream, {w, x}, misfits));
    return blocks;
  }

  Packing ScalePacking() const {
    return {.inputs = {kW, kWScale},
            .key = StrCat(params_.w.matrices, params_.w.blocked ? " blocked" : " natural"),
            .bytes = PackedScaleBytes(params_.w),
            .pack = [w = params_.w](const LaunchArgs& args) {
              return LaunchPackScales({w, args.inputs[kW], args.inputs[kWScale]}, 0, args.packed,
                                      args.stream);
            }};
  }

 private:
  static constexpr int kBlocksPerProcessor = 16;

  ProductParams params_;
  int64_t x_at_;
  int most_blocks_;
};

// Both factors in one pass, the device's best bf16 product, and a kernel that rarely has work.
Result<Plan> PlanExpanded(const ProductParams& params, const DeviceInfo& device,
                          int64_t workspace_limit) {
  const grouped_gemm::Params& shape = params.shape;
  BufferLayout workspace;
  const Inputs inputs(params, device, device.processors, workspace);
  const int64_t w_at = workspace.Add(2 * shape.n * shape.k);
  const int64_t misfits_at = workspace.Add(inputs.most_blocks() * sizeof(int));
  KS_ASSIGN_OR_RETURN(
      const InnerCall product,
      InnerCall::Make(
          "gemm",
          {{"a", {DType::kBF16, {shape.rows, shape.k}}}, {"b", {DType::kBF16, {shape.n, shape.k}}}},
          {{"trans_b", true}}, device, workspace_limit - workspace.bytes()));
  const int64_t product_at = workspace.Add(product.workspace_bytes());
  const gpu::Grid redo_grid = {.blocks = device.processors, .threads = 256, .early_start = true};
  const auto launch = [=](const LaunchArgs& args) -> Status {
    const ScaledCall call = inputs.Bind(args);
    void* const w = args.workspace_at<void>(w_at);
    int* const misfits = args.workspace_at<int>(misfits_at);
    KS_ASSIGN_OR_RETURN(const int count, inputs.Expand(args, w, misfits));
    KS_RETURN_IF_ERROR(product.Launch(args, {const_cast<void*>(call.x), w}, call.out, product_at));
    return gpu::Launch(RedoKernel, redo_grid, args.stream, call.given, misfits, count,
                       static_cast<gpu::BFloat16*>(call.out));
  };
  return Plan{.config = kExpanded,
              .workspace_bytes = workspace.bytes(),
              .estimated_seconds = EstimateSeconds({.bytes = 1.5 * product_at}, device, 1) +
                                   product.estimated_seconds() +
                                   RedoSeconds(shape, device.processors),
              .launch = launch};
}

Result<Plan> PlanInRegisters(const Problem& problem, const ProductParams& params,
                             const DeviceInfo& device, const PlanOptions& options) {
  const gemm::Params sizes = {.m = params.shape.rows,
                              .n = params.shape.n,
                              .k = params.shape.k,
                              .dtype = DType::kBF16,
                              .out_dtype = DType::kBF16};
  BufferLayout workspace;
  const Inputs inputs(params, device, device.processors, workspace);
  const Capacity capacity = {device.processors, 0, device.bytes_per_second};
  const int64_t room = std::max<int64_t>(options.workspace_limit - workspace.bytes(), 0);
  const Tiling tiling =
      ChooseScaledTiling(sizes, capacity, options.config, room / kAlignment * kAlignment);
  const TileGrid grid = TileGrid::Of(sizes, tiling, capacity);
  KS_RETURN_IF_ERROR(CheckGrid(sizes, grid));
  const int64_t partials_at = workspace.Add(PartialBytes(sizes, grid));
  const int box_rows = CeilDiv(std::min<int64_t>(tiling.width, sizes.m), tiling.cluster_size);
  const auto launch = [=](const LaunchArgs& args) -> Status {
    const ScaledCall call = inputs.Bind(args);
    const bool split = grid.splits > 1;
    float* const partials = args.workspace_at<float>(partials_at);
    ScaledProduct<DenseScheduler> product = {
        .layout = ScaledStages(tiling.width),
        .cluster_size = tiling.cluster_size,
        .scheduler = DenseScheduler::For(sizes, tiling, grid),
        .epilogue = {call.given, static_cast<int>(grid.split_k_blocks * kBlockK)},
    };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
    KS_ASSIGN_OR_RETURN(product.loader,
                        MakeLoader(call, box_rows, tiling.cluster_size, grid.cell_columns == 1));
    KS_ASSIGN_OR_RETURN(
        product.destination,
        Destination::Make(split ? partials : call.out, split ? DType::kF32 : DType::kBF16,
                          grid.splits, sizes.m, sizes.n, true));
    KS_RETURN_IF_ERROR(inputs.Expand(args).status());
    KS_RETURN_IF_ERROR(LaunchProduct(product, grid.clusters, params.x_is_quantized, args.stream));
    return split ? LaunchSumSplits(sizes, partials, grid.splits, false, args) : Status();
  };
  return Plan{.config = tiling.Name(),
              .workspace_bytes = workspace.bytes(),
              .estimated_seconds = 2 * EstimateSeconds(problem.cost, device, 1) +
                                   RedoSeconds(params.shape, grid.clusters * tiling.cluster_size),
              .launch = launch,
              .packing = inputs.ScalePacking()};
}

Result<Plan> PlanDense(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  const ProductParams params = mxfp8::ProductParamsOf(problem);
  const grouped_gemm::Params& shape = params.shape;
  if (shape.out_dtype != DType::kBF16) return Decline("it needs MXFP8 or bf16 factors");
  const auto [least, most] = std::minmax({shape.rows, shape.n, shape.k});
  if (least == 0 || most > kMaxExtent) return Decline("it needs M, N and K from 1 to ", kMaxExtent);
  if (options.config == kExpanded) return PlanExpanded(params, device, options.workspace_limit);
  if (options.config.empty() && shape.rows >= kExpandedRows) {
    Result<Plan> plan = PlanExpanded(params, device, options.workspace_limit);
    if (plan.ok() && plan->workspace_bytes <= options.workspace_limit) return plan;
  }
  return PlanInRegisters(problem, params, device, options);
}

Result<Plan> PlanGrouped(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  const ProductParams params = mxfp8::ProductParamsOf(problem);
  KS_ASSIGN_OR_RETURN(const int sms, grouped_gemm::UsableSms(params.shape, device));
  if (params.shape.out_dtype != DType::kBF16) return Decline("it needs MXFP8 or bf16 factors");
  GroupedGrid grid = ScaledGrid(params.shape, sms);
  for (const GroupedConfig& config : kGroupedConfigs) {
    if (options.config != config.name) continue;
    grid.width = config.width;
    grid.paired = config.paired;
  }
  KS_RETURN_IF_ERROR(grid.Check());
  BufferLayout workspace;
  workspace.Add(grouped_gemm::GroupTable::Bytes(params.shape.groups));
  const Inputs inputs(params, device, sms, workspace);
  const auto launch = [=](const LaunchArgs& args) -> Status {
    KS_RETURN_IF_ERROR(inputs.Expand(args).status());
    return LaunchScaledGrouped(grid, inputs.Bind(args), args.inputs[kSplitSizes], args.workspace,
                               args);
  };
  return Plan{.config = Tiling{grid.width, grid.cluster_size()}.Name(),
              .workspace_bytes = workspace.bytes(),
              .estimated_seconds = grid.EstimatedSeconds() +
                                   EstimateSeconds(problem.cost, device, 1) +
                                   RedoSeconds(params.shape, grid.clusters() * grid.cluster_size()),
              .launch = launch,
              .packing = inputs.ScalePacking()};
}

std::vector<std::string> DenseConfigs() {
  std::vector<std::string> names = {kExpanded};
  for (const Tiling& tiling : kScaledTilings) names.push_back(tiling.Name());
  return names;
}

std::vector<std::string> GroupedConfigs() {
  std::vector<std::string> names;
  for (const GroupedConfig& config : kGroupedConfigs) names.emplace_back(config.name);
  return names;
}

const bool kDenseRegistered = RegisterKernel({
    .op = "mm_mxfp8",
    .name = "mm_mxfp8.sm90",
    .doc = "Dequantises b in the registers, for MXFP8 or bf16 a.",
    .backend = Backend::kCuda,
    .arch = kArch,
    .priority = kTunedPriority,
    .configs = DenseConfigs(),
    .plan = PlanDense,
});

const bool kGroupedRegistered = RegisterKernel({
    .op = "grouped_gemm_mxfp8",
    .name = "grouped_gemm_mxfp8.sm90",
    .doc = "Dequantises w in the registers, for MXFP8 or bf16 x.",
    .backend = Backend::kCuda,
    .arch = kArch,
    .priority = kTunedPriority,
    .configs = GroupedConfigs(),
    .plan = PlanGrouped,
});

}  // namespace

Status LaunchPackScales(const GivenFactor& w, int gate_rows, void* packed, Stream* stream) {
  return gpu::Launch(PackScalesKernel, gpu::StridingGrid(PackedScaleBytes(w.layout), kTileScales),
                     stream, w, gate_rows, static_cast<uint8_t*>(packed));
}

GroupedGrid ScaledGrid(const grouped_gemm::Params& params, int sms) {
  const int width = GroupedGrid::WidthFor(params);
  const bool paired = sms > 1 && params.n > kTileRows && width > kCoarseWidthStep;
  return {params, width, paired, sms};
}

Status LaunchScaledGrouped(const GroupedGrid& grid, const ScaledCall& call, const void* sizes,
                           void* table_memory, const LaunchArgs& args) {
  const grouped_gemm::Params& params = grid.params;
  const grouped_gemm::GroupTable table = grid.TableAt(table_memory);
  ScaledProduct<GroupedScheduler> product = {
      .layout = ScaledStages(grid.width),
      .cluster_size = grid.cluster_size(),
      .scheduler = grid.Scheduler(table),
      .epilogue = {call.given, static_cast<int>(params.k), table},
  };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
  // Small boxes waste less on an expert of few rows.
  const int box_rows = grid.width <= kCoarseWidthStep ? kWidthStep : 2 * kWidthStep;
  KS_ASSIGN_OR_RETURN(product.loader,
                      MakeLoader(call, box_rows, grid.cluster_size(), grid.ReadsWeightsOnce()));
  KS_ASSIGN_OR_RETURN(product.destination,
                      Destination::Make(call.out, DType::kBF16, 1, params.rows, params.n, true));
  KS_RETURN_IF_ERROR(grouped_gemm::LaunchFillTable(params, sizes, table, args));
  return LaunchProduct(product, grid.clusters(), true, args.stream);
}

}  // namespace kernelserve::sm90::matmul
