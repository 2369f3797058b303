// mm_mxfp8.sm90 and grouped_gemm_mxfp8.sm90: gemm.sm90's product with the weights on the left,
// where they are read as bytes and dequantised in the registers. An MXFP8 x is expanded to bf16
// first.
#include <algorithm>
#include <string>
#include <vector>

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
template <typename Scheduler, int kPanels>
using ScaledProduct = Product<Scheduler, ScaledLoader<kPanels>, ScaledMultiplier<kPanels>,
                              RedoEpilogue<kWidest<kPanels>>, Writer<kWidest<kPanels>>>;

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

template <int kPanels>
Result<ScaledLoader<kPanels>> MakeLoader(const ScaledCall& call, int box_rows, int cluster_size,
                                         bool read_once) {
  const auto& [x, w] = call.given;
  ScaledLoader<kPanels> loader;
  KS_ASSIGN_OR_RETURN(loader.weights, decltype(loader.weights)::Make(w.values, call.packed_scales,
                                                                     w.layout, read_once));
  KS_ASSIGN_OR_RETURN(
      loader.x, Source::Make(call.x, {Major::kK, x.layout.rows, x.layout.k}, box_rows, cluster_size,
                             L2Hint::kNormal, Fetch::kTwoLines));
  return loader;
}

// What both plans do with their inputs.
class Inputs {
 public:
  Inputs(const ProductParams& params, const DeviceInfo& device, int sms, BufferLayout& workspace)
      : params_(params),
        x_at_(workspace.Add(params.x_is_quantized ? 2 * params.x.rows * params.x.k : 0)),
        most_blocks_(sms < device.processors ? sms : kBlocksPerProcessor * sms) {}

  ScaledCall Bind(const LaunchArgs& args) const {
    return {{{params_.x, args.inputs[kX], args.inputs[kXScale]},
             {params_.w, args.inputs[kW], args.inputs[kWScale]}},
            params_.x_is_quantized ? args.workspace_at<void>(x_at_) : args.inputs[kX],
            args.packed,
            args.outputs[0]};
  }

  // Makes Bind's x.
  Status Expand(const LaunchArgs& args) const {
    if (!params_.x_is_quantized) return {};
    const int64_t blocks = CeilDiv(PiecesOf(params_.x), kExpandThreads * kPiecesPerThread);
    return gpu::Launch(ExpandKernel, {std::min(blocks, most_blocks_), kExpandThreads}, args.stream,
                       Bind(args).given.x, args.workspace_at<uint4>(x_at_));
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
  int64_t most_blocks_;
};

Result<Plan> PlanDense(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  const ProductParams params = mxfp8::ProductParamsOf(problem);
  if (params.shape.out_dtype != DType::kBF16) return Decline("it needs MXFP8 or bf16 factors");
  const auto [least, most] = std::minmax({params.shape.rows, params.shape.n, params.shape.k});
  if (least == 0 || most > kMaxExtent) return Decline("it needs M, N and K from 1 to ", kMaxExtent);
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
  const TileGrid grid = ScaledTileGrid(sizes, tiling, capacity);
  KS_RETURN_IF_ERROR(CheckGrid(sizes, grid));
  const int64_t partials_at = workspace.Add(PartialBytes(sizes, grid));
  const int box_rows = CeilDiv(std::min<int64_t>(tiling.width, sizes.m), tiling.cluster_size);
  const auto launch = [=](const LaunchArgs& args) -> Status {
    const ScaledCall call = inputs.Bind(args);
    const bool split = grid.splits > 1;
    float* const partials = args.workspace_at<float>(partials_at);
    KS_ASSIGN_OR_RETURN(
        const Destination destination,
        Destination::Make(split ? partials : call.out, split ? DType::kF32 : DType::kBF16,
                          grid.splits, sizes.m, sizes.n, true));
    KS_RETURN_IF_ERROR(WithPanels(tiling.width, [&]<int kPanels>() -> Status {
      KS_ASSIGN_OR_RETURN(
          const auto loader,
          MakeLoader<kPanels>(call, box_rows, tiling.cluster_size, grid.cell_columns == 1));
      const ScaledProduct<DenseScheduler, kPanels> product = {
          .loader = loader,
          .destination = destination,
          .layout = ScaledStages(tiling.width),
          .cluster_size = tiling.cluster_size,
          .multiplier = {call.packed_scales, call.given.w.layout},
          .scheduler = DenseScheduler::For(sizes, tiling, grid),
          .epilogue = {call.given, static_cast<int>(grid.split_k_blocks * kPanels * kBlockK)}};
      KS_RETURN_IF_ERROR(inputs.Expand(args));
      return LaunchProduct(product, grid.clusters, params.x_is_quantized, args.stream);
    }));
    return split ? LaunchSumSplits(sizes, partials, grid.splits, false, args) : Status();
  };
  return Plan{.config = tiling.Name(),
              .workspace_bytes = workspace.bytes(),
              .estimated_seconds = 2 * EstimateSeconds(problem.cost, device, 1) +
                                   RedoSeconds(params.shape, grid.clusters * tiling.cluster_size),
              .launch = launch,
              .packing = inputs.ScalePacking()};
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
    KS_RETURN_IF_ERROR(inputs.Expand(args));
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
  std::vector<std::string> names;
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

Status LaunchPackScales(const mxfp8::InputOperand& w, int gate_rows, void* packed, Stream* stream) {
  const int64_t scales = UnusualFlagOffset(w.layout);
  KS_RETURN_IF_ERROR(stream->FillBytes(static_cast<uint8_t*>(packed) + scales, 0, sizeof(int)));
  return gpu::Launch(PackScalesKernel, gpu::StridingGrid(scales, kTileScales), stream, w, gate_rows,
                     static_cast<uint8_t*>(packed));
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
  // Small boxes waste less on an expert of few rows.
  const int box_rows = grid.width <= kCoarseWidthStep ? kWidthStep : 2 * kWidthStep;
  KS_ASSIGN_OR_RETURN(const Destination destination,
                      Destination::Make(call.out, DType::kBF16, 1, params.rows, params.n, true));
  return WithPanels(grid.width, [&]<int kPanels>() -> Status {
    KS_ASSIGN_OR_RETURN(const auto loader, MakeLoader<kPanels>(call, box_rows, grid.cluster_size(),
                                                               grid.ReadsWeightsOnce()));
    const ScaledProduct<PaddedScheduler, kPanels> product = {
        .loader = loader,
        .destination = destination,
        .layout = ScaledStages(grid.width),
        .cluster_size = grid.cluster_size(),
        .multiplier = {call.packed_scales, call.given.w.layout},
        .scheduler = {grid.Scheduler(table, kPanels), grouped_gemm::Padding::Of(params, call.out)},
        .epilogue = {call.given, static_cast<int>(params.k), table}};
    KS_RETURN_IF_ERROR(grouped_gemm::LaunchFillTable(params, sizes, table, args));
    return LaunchProduct(product, grid.clusters(), true, args.stream);
  });
}

}  // namespace kernelserve::sm90::matmul
