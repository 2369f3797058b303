#include "server/engine/plan/autotune.h"

#include <algorithm>

#include "server/engine/plan/launch_timing.h"

namespace kernelserve::engine {
namespace {

// Estimates are right to a factor of a few, so a candidate this far behind cannot win.
constexpr double kHopelessRatio = 10;
// A smaller gain than this is noise, and not worth leaving the usual choice for.
constexpr double kLeastGain = 1.02;

// The first run is a warm-up. Short kernels are noisier, and get more samples.
int64_t RunsFor(const PlannedKernel& candidate) {
  constexpr double kSecondsEach = 0.05;
  return static_cast<int64_t>(
      std::clamp(kSecondsEach / std::max(candidate.plan.estimated_seconds, 1e-6), 2.0, 10.0));
}

}  // namespace

std::string NameOf(const PlannedKernel& planned) {
  // A plan may also report a variant that no request can name, and that it will pick again.
  const bool nameable = std::ranges::count(planned.kernel->configs, planned.plan.config) > 0;
  return nameable ? planned.kernel->name + ":" + planned.plan.config : planned.kernel->name;
}

std::vector<PlannedKernel> FindCandidates(const Registry& registry, const Problem& problem,
                                          const DeviceInfo& device, PlannedKernel usual,
                                          bool same_kernel, int64_t workspace_limit) {
  const double longest = kHopelessRatio * std::max(usual.plan.estimated_seconds, 10e-6);
  const Kernel* const usual_kernel = usual.kernel;
  std::vector<PlannedKernel> candidates;
  candidates.push_back(std::move(usual));
  for (const Kernel* kernel : registry.Kernels(problem.op->name, device)) {
    const bool untried = kernel->PriorityOn(problem, device) <= kUntriedPriority;
    if (kernel != usual_kernel && (same_kernel || untried)) continue;
    std::vector<std::string> configs = {""};
    configs.insert(configs.end(), kernel->configs.begin(), kernel->configs.end());
    for (const std::string& config : configs) {
      Result<Plan> plan = PlanKernel(*kernel, problem, device, {config, workspace_limit});
      if (!plan.ok() || plan->estimated_seconds > longest) continue;
      const int64_t packed_bytes = plan->packing ? plan->packing->bytes : 0;
      if (plan->workspace_bytes > workspace_limit - packed_bytes) continue;
      PlannedKernel candidate = {kernel, *std::move(plan)};
      if (std::ranges::count(candidates, NameOf(candidate), NameOf) == 0) {
        candidates.push_back(std::move(candidate));
      }
    }
  }
  return candidates;
}

double AutotuneSeconds(std::span<const PlannedKernel> candidates, const DeviceInfo& device) {
  double seconds = 0;
  for (const PlannedKernel& candidate : candidates) {
    seconds += static_cast<double>(RunsFor(candidate)) *
               (candidate.plan.estimated_seconds + EvictionSeconds(device));
  }
  return seconds;
}

Result<size_t> FindFastest(StreamWorker& worker, std::span<const PlannedKernel> candidates,
                           const LaunchArgs& args, std::span<std::byte> eviction) {
  std::vector<double> medians;
  for (const PlannedKernel& candidate : candidates) {
    if (candidate.plan.packing) KS_RETURN_IF_ERROR(candidate.plan.packing->pack(args));
    std::vector<double> micros;
    KS_RETURN_IF_ERROR(TimeRuns(worker, candidate, args, eviction, RunsFor(candidate), micros));
    medians.push_back(Median({micros.begin() + 1, micros.end()}));
  }
  medians[0] /= kLeastGain;
  return static_cast<size_t>(std::ranges::min_element(medians) - medians.begin());
}

std::optional<std::string> AutotuneCache::Find(const std::string& problem) {
  const absl::MutexLock lock(&mutex_);
  const auto found = by_problem_.find(problem);
  if (found == by_problem_.end()) return std::nullopt;
  entries_.splice(entries_.end(), entries_, found->second);
  return found->second->second;
}

void AutotuneCache::Insert(const std::string& problem, std::string winner) {
  const absl::MutexLock lock(&mutex_);
  if (by_problem_.contains(problem)) return;
  const auto entry = entries_.emplace(entries_.end(), problem, std::move(winner));
  by_problem_.emplace(entry->first, entry);
  if (entries_.size() <= capacity_) return;
  by_problem_.erase(entries_.front().first);
  entries_.pop_front();
}

}  // namespace kernelserve::engine
