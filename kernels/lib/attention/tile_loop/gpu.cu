// The passes on any GPU.
#include <algorithm>

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/attention/tile_loop/block.cuh"
#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/warp.cuh"

namespace kernelserve::attention::tile_loop {
namespace {

__global__ void __launch_bounds__(kThreads)
    TileLoopKernel(const VariantParams p, const Tasks tasks, void* result) {
  __shared__ SharedStorage shared;
  Block(p, tasks, shared).Run(result);
}

__global__ void __launch_bounds__(kThreads, 1)
    MaskGradientKernel(const VariantParams p, const MaskTasks tasks, void* d_mask) {
  __shared__ SharedStorage shared;
  MaskBlock(p, tasks, shared).Run(d_mask);
}

constexpr int kDeltaLanes = 8;

// The statistics that the given lse and out imply, with a few lanes for each query's d_out·out.
__global__ void GivenStatisticsKernel(const VariantParams p, int64_t queries) {
  const int64_t query = gpu::GlobalThread() / kDeltaLanes;
  const int lane = static_cast<int>(threadIdx.x) % kDeltaLanes;
  float sum = 0;
  if (query < queries) {
    const int64_t offset = OutOffsetOf(p.base, query);
    for (int c = lane * gpu::kPack; c < p.base.value_dim; c += kDeltaLanes * gpu::kPack) {
      const int count = gpu::PackCount(p.base.value_dim - c);
      const gpu::Pack left = gpu::LoadPack(p.given_out, p.base.dtype, offset + c, count);
      const gpu::Pack right = gpu::LoadPack(p.d_out, p.base.dtype, offset + c, count);
#pragma unroll
      for (int i = 0; i < gpu::kPack; ++i) sum += left.values[i] * right.values[i];
    }
  }
  sum = gpu::LaneSum<kDeltaLanes>(sum);
  if (query < queries && lane == 0) p.statistics[query] = {p.given_lse[query], 1, sum};
}

Status LaunchPasses(const Variant& variant, const LaunchArgs& args) {
  VariantParams p = variant.Bind(args);
  p.statistics = args.workspace_at<RowStatistics>(0);
  const Results results = variant.ResultsOf(args);
  KS_RETURN_IF_ERROR(LaunchCheckAndPad(p.base, results, args.stream));
  KS_RETURN_IF_ERROR(LaunchTargetCheck(p, args.stream));
  if (variant.has_given_out()) KS_RETURN_IF_ERROR(LaunchGivenStatistics(p, args.stream));
  for (const Pass pass : PassesOf(p)) {
    const Tasks tasks(p, pass, kTile, kPartChannels);
    KS_RETURN_IF_ERROR(gpu::Launch(TileLoopKernel, {tasks.Count(p), kThreads}, args.stream, p,
                                   tasks, ResultOf(pass, results)));
  }
  const MaskTasks mask(variant, kTile);
  return gpu::Launch(MaskGradientKernel, {mask.Count(), kThreads}, args.stream, p, mask,
                     args.outputs[kDMask]);
}

// A tile costs the same however few tokens it has, and few blocks leave processors idle.
double UsefulShare(const Variant& variant, const DeviceInfo& device) {
  const VariantParams& p = variant.params;
  int64_t blocks = device.processors;
  for (const Pass pass : PassesOf(p)) {
    const int64_t count = Tasks(p, pass, kTile, kPartChannels).Count(p);
    if (count > 0) blocks = std::min(blocks, count);
  }
  const int64_t rows = CeilDiv(p.base.total_queries(), std::max<int64_t>(p.base.batch, 1));
  const auto filled = [](int64_t tokens) {
    return static_cast<double>(Clamp(tokens, 1, kTile)) / kTile;
  };
  return filled(Clamp(rows, 1, kTile) * p.base.group) * filled(p.base.max_keys) *
         static_cast<double>(blocks) / device.processors;
}

const bool kRegistered = std::ranges::all_of(Variants(), [](const VariantOp& op) {
  return gpu::RegisterPortableKernel(op.name, "Passes over tiles in f32, for any GPU.",
                                     op.On(PlanOnGpu));
});

}  // namespace

Status LaunchGivenStatistics(const VariantParams& p, Stream* stream) {
  const gpu::Grid grid = {CeilDiv(CountStatistics(p) * kDeltaLanes, kThreads), kThreads};
  return gpu::Launch(GivenStatisticsKernel, grid, stream, p, CountStatistics(p));
}

Result<Plan> PlanOnGpu(const Variant& variant, const DeviceInfo& device, const PlanOptions&) {
  return Plan{
      .workspace_bytes = CountStatistics(variant.params) * int64_t{sizeof(RowStatistics)},
      .estimated_seconds = EstimateSeconds(WorstCaseCost(variant, kPartChannels, device.processors),
                                           device, 0.1 * UsefulShare(variant, device)),
      .launch = [variant](const LaunchArgs& args) { return LaunchPasses(variant, args); },
  };
}

}  // namespace kernelserve::attention::tile_loop
