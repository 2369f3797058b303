// The time of each launch inside a request's steps.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/engine/guarded.h"
#include "server/engine/lane.h"
#include "server/engine/request.h"

namespace kernelserve::engine {

// Launches beyond these in one request count towards their step's last entry.
inline constexpr size_t kMaxProfiledLaunches = 4096;
inline constexpr size_t kMaxLaunchNameBytes = 100;

class LaunchProfile {
 public:
  // Runs `enqueue`, with a mark after each launch that the back end reports. `begin` is the lane's
  // latest mark.
  Status Observe(Lane& lane, Event* begin, const std::function<Status()>& enqueue) {
    std::vector<Launch>& launches = steps_.emplace_back();
    lane.stream().on_launch = [&](std::string_view name) -> Status {
      if (++seen_ > kMaxProfiledLaunches) return {};
      KS_ASSIGN_OR_RETURN(Event* const end, lane.Mark());
      launches.push_back({std::string(name.substr(0, kMaxLaunchNameBytes)), {begin, end}});
      begin = end;
      return {};
    };
    const Status status = Guarded(enqueue);
    lane.stream().on_launch = nullptr;
    return status;
  }

  // Call once the lane has drained. `whole` is the step's interval, and its kernel is the one entry
  // where the back end reported nothing, as the CPU and vendors' libraries do.
  Status Collect(size_t step, const Interval& whole, StepResult& result) {
    std::vector<Launch>& launches = steps_[step];
    if (launches.empty()) launches.push_back({result.kernel->name, whole});
    launches.back().interval.end = whole.end;
    for (Launch& launch : launches) {
      KS_ASSIGN_OR_RETURN(const double micros, launch.interval.Micros());
      result.launches.push_back({std::move(launch.name), micros});
    }
    return {};
  }

 private:
  struct Launch {
    std::string name;
    Interval interval;
  };

  std::vector<std::vector<Launch>> steps_;
  size_t seen_ = 0;
};

}  // namespace kernelserve::engine
