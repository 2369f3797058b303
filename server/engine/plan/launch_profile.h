// The time of each launch inside a request's steps, and the ticks of their kernels' sections.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/engine/common/catch_exceptions.h"
#include "server/engine/plan/request.h"
#include "server/engine/schedule/stream_worker.h"

namespace kernelserve::engine {

// Launches beyond these in one request count towards their step's last entry.
inline constexpr size_t kMaxProfiledLaunches = 4096;
inline constexpr size_t kMaxLaunchNameBytes = 100;

class LaunchProfile {
 public:
  // Runs `enqueue`, with an event after each launch that the back end reports. `begin` is the
  // stream's latest event.
  Status Observe(StreamWorker& worker, Event* begin, const std::function<Status()>& enqueue) {
    Observed& step = steps_.emplace_back();
    const SectionScope sections([&]() -> Result<SectionCounters*> {
      if (step.counters == nullptr) {
        KS_ASSIGN_OR_RETURN(step.counters, worker.ClearSectionCounters(steps_.size() - 1));
      }
      return step.counters;
    });
    worker.stream().on_launch = [&](std::string_view name) -> Status {
      if (++seen_ > kMaxProfiledLaunches) return {};
      KS_ASSIGN_OR_RETURN(Event* const end, worker.RecordEvent());
      step.launches.push_back({std::string(name.substr(0, kMaxLaunchNameBytes)), {begin, end}});
      begin = end;
      return {};
    };
    const Status status = CatchExceptions(enqueue);
    worker.stream().on_launch = nullptr;
    return status;
  }

  // Call once the stream is idle. `whole` is the step's interval, and its kernel is the one entry
  // where the back end reported nothing, as the CPU and vendors' libraries do.
  Status Collect(StreamWorker& worker, size_t step, const Interval& whole, StepResult& result) {
    auto& [launches, counters] = steps_[step];
    if (launches.empty()) launches.push_back({result.kernel->name, whole});
    launches.back().interval.end = whole.end;
    for (Launch& launch : launches) {
      KS_ASSIGN_OR_RETURN(const double micros, launch.interval.Micros());
      result.launches.push_back({std::move(launch.name), micros});
    }
    return counters == nullptr ? Status() : CollectSections(worker, counters, result);
  }

 private:
  struct Launch {
    std::string name;
    Interval interval;
  };

  struct Observed {
    std::vector<Launch> launches;
    SectionCounters* counters = nullptr;  // On the device, if a kernel asked for them.
  };

  Status CollectSections(StreamWorker& worker, const SectionCounters* counters,
                         StepResult& result) {
    if (!fetched_) fetched_ = std::make_unique<SectionCounters>();
    KS_RETURN_IF_ERROR(worker.stream().CopyToHost(fetched_.get(), counters, sizeof(*counters)));
    KS_RETURN_IF_ERROR(worker.Synchronize());
    for (size_t section = 0; section < kSectionNames.size(); ++section) {
      uint64_t ticks = 0;
      for (const auto& row : fetched_->ticks) ticks += row[section];
      if (ticks > 0) result.sections.push_back({std::string(kSectionNames[section]), ticks});
    }
    return {};
  }

  std::vector<Observed> steps_;
  std::unique_ptr<SectionCounters> fetched_;  // Here, so that it outlives a copy that fails.
  size_t seen_ = 0;
};

}  // namespace kernelserve::engine
