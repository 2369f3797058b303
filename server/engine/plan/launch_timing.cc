#include "server/engine/plan/launch_timing.h"

#include <algorithm>

namespace kernelserve::engine {

int64_t EvictionBytes(const DeviceInfo& device) {
  return std::clamp(6 * device.cache_bytes, int64_t{1} << 20, int64_t{256} << 20);
}

double EvictionSeconds(const DeviceInfo& device) {
  return EstimateSeconds({.bytes = static_cast<double>(EvictionBytes(device))}, device, 1);
}

Status TimeRuns(StreamWorker& worker, const PlannedKernel& planned, const LaunchArgs& args,
                std::span<std::byte> eviction, int64_t runs, std::vector<double>& micros) {
  const size_t earlier_events = worker.recorded_events();
  std::vector<Interval> intervals(runs);
  for (auto& [before, after] : intervals) {
    if (!eviction.empty()) {
      KS_RETURN_IF_ERROR(worker.stream().FillBytes(eviction.data(), 0, std::ssize(eviction)));
    }
    KS_ASSIGN_OR_RETURN(before, worker.RecordEvent());
    KS_RETURN_IF_ERROR(planned.plan.launch(args).WithContext(planned.kernel->name));
    KS_ASSIGN_OR_RETURN(after, worker.RecordEvent());
  }
  KS_RETURN_IF_ERROR(intervals.back().end->Wait());
  for (const Interval& interval : intervals) {
    KS_ASSIGN_OR_RETURN(micros.emplace_back(), interval.Micros());
  }
  worker.ReuseEventsAfter(earlier_events);
  return {};
}

double Median(std::vector<double> samples) {
  if (samples.empty()) return 0;
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

}  // namespace kernelserve::engine
