// The sweeps on any GPU.
#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/attention/device.cuh"
#include "kernels/ops/attention/mxfp8.h"
#include "kernels/ops/attention_relatives/block.cuh"

namespace kernelserve::relatives {
namespace {

__global__ void __launch_bounds__(kThreads)
    SweepKernel(const Params p, const Tasks tasks, void* result) {
  __shared__ Shared shared;
  Block(p, tasks, shared).Run(result);
}

constexpr int kDeltaLanes = 8;

// The statistics that the given lse and out imply, with a few lanes for each query's d_out·out.
__global__ void GivenStatisticsKernel(const Params p, int64_t queries) {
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

__global__ void CheckTargetsKernel(const Params p) {
  ErrorWord found;
  CheckTargets(p, {gpu::GlobalThread(), gpu::GridThreads()},
               [&](uint32_t code, int64_t position, int64_t value) {
                 if (found.code == 0) found = {code, position, value};
               });
  if (found.code != 0) gpu::ReportError(p.base.error, found.code, found.position, found.value);
}

Status LaunchSweeps(const Schedule& schedule, const LaunchArgs& args) {
  const Params p = schedule.Bind(args);
  KS_RETURN_IF_ERROR(LaunchCheckAndPad(p.base, schedule.ResultsOf(args), args.stream));
  KS_RETURN_IF_ERROR(LaunchTargetCheck(p, args.stream));
  if (schedule.has_given_out()) {
    const gpu::Grid grid = {CeilDiv(schedule.queries() * kDeltaLanes, kThreads), kThreads};
    KS_RETURN_IF_ERROR(
        gpu::Launch(GivenStatisticsKernel, grid, args.stream, p, schedule.queries()));
  }
  for (const Sweep sweep : schedule.sweeps()) {
    const Tasks tasks(p, sweep, kTile, kPartChannels);
    KS_RETURN_IF_ERROR(gpu::Launch(SweepKernel, {tasks.Count(p), kThreads}, args.stream, p, tasks,
                                   schedule.ResultOf(sweep, args)));
  }
  return {};
}

// A tile costs the same however few lines it has, and few blocks leave processors idle.
double UsefulShare(const Schedule& schedule, const DeviceInfo& device) {
  const Params& p = schedule.params();
  int64_t blocks = device.processors;
  for (const Sweep sweep : schedule.sweeps()) {
    const int64_t count = Tasks(p, sweep, kTile, kPartChannels).Count(p);
    if (count > 0) blocks = std::min(blocks, count);
  }
  const int64_t rows = CeilDiv(p.base.total_queries(), std::max<int64_t>(p.base.batch, 1));
  const auto filled = [](int64_t lines) {
    return static_cast<double>(Clamp(lines, 1, kTile)) / kTile;
  };
  return filled(Clamp(rows, 1, kTile) * p.base.group) * filled(p.base.max_keys) *
         static_cast<double>(blocks) / device.processors;
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Schedule schedule(problem);
  return Plan{
      .workspace_bytes = schedule.workspace_bytes(),
      .estimated_seconds = EstimateSeconds(schedule.WorstCaseCost(kPartChannels), device,
                                           0.1 * UsefulShare(schedule, device)),
      .launch = [schedule](const LaunchArgs& args) { return LaunchSweeps(schedule, args); },
  };
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return RegisterKernel({.op = op,
                         .name = op + ".portable",
                         .doc = "Sweeps over tiles in f32, for any GPU.",
                         .backend = gpu::kBackend,
                         .plan = PlanPortable});
});

}  // namespace

Status LaunchTargetCheck(const Params& p, Stream* stream) {
  if (!p.num_targets.present) return {};
  const int64_t threads = std::min(p.base.batch, attention::kMaxCheckThreads);
  return gpu::Launch(CheckTargetsKernel, gpu::StridingGrid(threads), stream, p);
}

}  // namespace kernelserve::relatives

namespace kernelserve::attention {

Result<Plan> PlanMxfp8OnGpu(const Problem& problem, const DeviceInfo& device) {
  return relatives::PlanPortable(problem, device, {});
}

}  // namespace kernelserve::attention
