// mm_mxfp8.sm90 and grouped_gemm_mxfp8.sm90: the Hopper GEMM with the weights as operand A. They
// are read as bytes and dequantised in the registers. An MXFP8 x is expanded to bf16 first.
#include <algorithm>
#include <string>
#include <vector>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/mxfp8/sm90/cost_model.h"
#include "kernels/lib/mxfp8/sm90/gemm.cuh"
#include "kernels/lib/sm90/gemm/scheduler.cuh"
#include "kernels/lib/sm90/gemm/split_k.cuh"
#include "kernels/ops/mxfp8/convert.cuh"
#include "kernels/ops/mxfp8/op.h"

namespace kernelserve::sm90::gemm::scaled {
namespace {

using mxfp8::GemmParams;
using enum mxfp8::Input;

// What both plans do with their inputs.
class Inputs {
 public:
  Inputs(const GemmParams& params, const DeviceInfo& device, int sms, BufferLayout& workspace)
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
    return mxfp8::LaunchDequantize({.layout = params_.x,
                                    .elements = args.inputs[kX],
                                    .scales = args.inputs[kXScale],
                                    .out = args.workspace_at<void>(x_at_),
                                    .dtype = DType::kBF16,
                                    .max_blocks = most_blocks_,
                                    .misfits_as_nan = true},
                                   args.stream);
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

  GemmParams params_;
  int64_t x_at_;
  int64_t most_blocks_;
};

__global__ void SplitKReduceKernel(const float* partials, int splits, int outputs,
                                   gpu::BFloat16* out) {
  ReduceSplits(partials, splits, outputs,
               [&](int index, float sum) { out[index] = gpu::FromFloat<gpu::BFloat16>(sum); });
}

Result<Plan> PlanDense(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  const GemmParams params = mxfp8::GemmParamsOf(problem);
  if (params.shape.out_dtype != DType::kBF16) return Decline("it needs MXFP8 or bf16 operands");
  const auto [least, most] = std::minmax({params.shape.rows, params.shape.n, params.shape.k});
  if (least == 0 || most > kMaxExtent) return Decline("it needs M, N and K from 1 to ", kMaxExtent);
  const ProblemShape sizes = {.m = params.shape.rows, .n = params.shape.n, .k = params.shape.k};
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
          MakeLoader<kPanels>(call, box_rows, tiling.cluster_size, grid.grid_columns == 1));
      const ScaledGemm<DenseScheduler, kPanels> kernel = {
          .loader = loader,
          .destination = destination,
          .layout = ScaledStages(tiling.width),
          .cluster_size = tiling.cluster_size,
          .dispatcher = {call.packed_scales, call.given.w.layout},
          .scheduler = DenseScheduler::For(sizes, tiling, grid),
          .epilogue = {call.given, static_cast<int>(grid.split_k_blocks * kPanels * kBlockK)}};
      KS_RETURN_IF_ERROR(inputs.Expand(args));
      return LaunchGemm(kernel, grid.clusters, params.x_is_quantized, args.stream);
    }));
    if (!split) return {};
    return gpu::Launch(SplitKReduceKernel, SplitKGrid(sizes), args.stream, partials, grid.splits,
                       sizes.outputs(), static_cast<gpu::BFloat16*>(call.out));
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
  const GemmParams params = mxfp8::GemmParamsOf(problem);
  KS_ASSIGN_OR_RETURN(const int sms, grouped::UsableSms(params.shape, device));
  if (params.shape.out_dtype != DType::kBF16) return Decline("it needs MXFP8 or bf16 operands");
  const GroupedGrid grid = NamedGrid(ScaledGrid(params.shape, sms), options.config);
  KS_RETURN_IF_ERROR(grid.Check());
  BufferLayout workspace;
  workspace.Add(grouped::GroupTable::Bytes(params.shape.groups));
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

const bool kDenseRegistered =
    gpu::RegisterSm90Kernel("mm_mxfp8", "Dequantises b in the registers, for MXFP8 or bf16 a.",
                            PlanDense, NamesOf(kScaledTilings));

const bool kGroupedRegistered = gpu::RegisterSm90Kernel(
    "grouped_gemm_mxfp8", "Dequantises w in the registers, for MXFP8 or bf16 x.", PlanGrouped,
    NamesOf(kGroupedTilings));

}  // namespace

}  // namespace kernelserve::sm90::gemm::scaled
