// softmax and the norms on Hopper, where one block cannot hold a group in registers. A cluster
// holds it in shared memory instead, so that x is still read from device memory once.
#include <algorithm>
#include <array>
#include <span>

#include "kernels/core/registry.h"
#include "kernels/ops/reduction/sm90/cluster_block.cuh"

namespace kernelserve::reduction::clustered {
namespace {

// The kernel's own choice is the first of these that holds a whole set, or else the last. Channels
// are slower on the first, and skip it. So do short columns, where the narrower strip would leave a
// block little work.
constexpr std::array kLineConfigs = {Config{4, 256, 16}, Config{3, 256, 16}, Config{2, 512, 16}};
constexpr std::array kStripConfigs = {Config{3, 256, 16, 64}, Config{3, 256, 16, 128},
                                      Config{2, 256, 16, 64}};
constexpr int kShortColumn = 512;
// These run only by name. The last two read even the selftest's small cases twice.
constexpr std::array kOtherConfigs = {Config{4, 256, 16, 64}, Config{2, 512, 16, 64},
                                      Config{2, 256, 8}, Config{3, 256, 2}, Config{3, 256, 8, 128}};

using Configs = std::span<const Config>;
constexpr std::array<Configs, 3> kAllConfigs = {kLineConfigs, kStripConfigs, kOtherConfigs};

template <typename T, Statistic kStatistic, typename Set, bool kFactorsAhead = false>
__global__ void __launch_bounds__(kMaxThreads, 2)
    ClusterKernel(const __grid_constant__ Job job, const __grid_constant__ Split split) {
  ClusterBlock<T, kStatistic, Set, kFactorsAhead>(job, split).Run();
}

auto KernelFor(const Job& job, const Split& split) {
  return gpu::DispatchFloat(job.x.dtype, [&]<typename T>() {
    using enum Statistic;
    if (job.view.inner != 1) return &ClusterKernel<T, kSoftmax, Strip<T>>;
    if (job.affine_by_group) return &ClusterKernel<T, kMoments, Channel<T>>;
    if (job.statistic == kSoftmax) return &ClusterKernel<T, kSoftmax, Row<T>>;
    if (split.factors_ahead) return &ClusterKernel<T, kMoments, Row<T>, true>;
    return &ClusterKernel<T, kMoments, Row<T>>;
  });
}

Status LaunchClusters(const Job& job, const Split& split, Stream* stream) {
  const gpu::Grid grid = {split.blocks(), split.threads, split.shared_bytes(), split.cluster};
  return gpu::Launch(KernelFor(job, split), grid, stream, job, split);
}

Config ChooseConfig(const Job& job, const DeviceInfo& device, const std::string& name) {
  for (const Configs list : kAllConfigs) {
    for (const Config& config : list) {
      if (!name.empty() && config.name() == name) return config;
    }
  }
  const bool lines = job.view.inner == 1;
  const bool skips_first = lines ? job.affine_by_group : job.view.length < kShortColumn;
  const Configs choices =
      Configs(lines ? kLineConfigs : kStripConfigs).subspan(skips_first ? 1 : 0);
  for (const Config& config : choices) {
    const Result<Split> split = SplitOf(job, config, device);
    if (split.ok() && split->holds_all()) return config;
  }
  return choices.back();
}

Result<Plan> PlanClusters(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  Job job = JobsOf(problem).jobs.front();
  job.shifts = job.scales = job.offsets = {};  // No workspace: the Norms stay in shared memory.
  if (!job.gathers()) return Decline("it needs the batch's own statistics");
  if (job.view.inner != 1 && job.statistic != Statistic::kSoftmax) {
    return Decline("it needs more than one value in an image's channel");
  }
  if (!job.has_one_dtype()) {
    return Decline("it needs out in the dtype of x, and weight and bias in that or f32");
  }
  if (job.view.inner == 1 && !job.affine_by_group && job.view.length <= kMaxTeam * kPerThread) {
    return Decline("it needs rows that are too long for one block's registers");
  }
  const Config config = ChooseConfig(job, device, options.config);
  KS_ASSIGN_OR_RETURN(const Split split, SplitOf(job, config, device));
  const double bytes = 3.0 * static_cast<double>(job.elements()) * SizeOf(job.x.dtype);
  return Plan{.config = config.name(),
              .estimated_seconds = EstimateSeconds({0, bytes}, device, 1),
              .launch = [job, split](const LaunchArgs& args) {
                return LaunchClusters(Bind(job, args), split, args.stream);
              }};
}

// The portable kernel spreads any set over the whole device, and its second read costs no more than
// this one's. Its three launches take as long as a thread here needs for about kMostValues.
bool BeatsPortable(const Job& job, const Split& split, const DeviceInfo& device) {
  constexpr int kMostValues = 96;
  const bool fills_device = split.blocks() >= device.processors;
  if (job.view.inner != 1) return fills_device || split.holds_all();
  if (fills_device) return 2 * split.slots >= split.batches;
  return split.share * (kChunkBytes / SizeOf(job.x.dtype)) <= kMostValues * split.threads;
}

int PriorityFor(const Problem& problem, const DeviceInfo& device) {
  const Job job = JobsOf(problem).jobs.front();
  const Result<Split> split = SplitOf(job, ChooseConfig(job, device, ""), device);
  return split.ok() && BeatsPortable(job, *split, device) ? kTunedPriority : kPortablePriority - 1;
}

bool Register(const std::string& op, bool takes_strips) {
  std::vector<std::string> names;
  for (const Configs list : kAllConfigs) {
    for (const Config& config : list) {
      if (takes_strips || config.strip_bytes == 0) names.push_back(config.name());
    }
  }
  return RegisterKernel({
      .op = op,
      .name = op + ".sm90",
      .doc = "A cluster holds a long row, a channel or a strip of columns in shared memory.",
      .backend = Backend::kCuda,
      .arch = sm90::kArch,
      .priority = kTunedPriority,
      .configs = names,
      .plan = PlanClusters,
      .priority_for = PriorityFor,
  });
}

const bool kRegistered = Register("softmax", true) && Register("batch_norm", false) &&
                         Register("layer_norm", false) && Register("rms_norm", false);

}  // namespace
}  // namespace kernelserve::reduction::clustered
