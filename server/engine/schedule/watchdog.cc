#include "server/engine/schedule/watchdog.h"

#include <absl/strings/str_join.h>
#include <absl/time/time.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "server/engine/common/periodic.h"

namespace kernelserve::engine {
namespace {

constexpr absl::Duration kCheckInterval = absl::Milliseconds(100);
// A longer gap between checks means that the whole process was paused, and the jobs with it.
constexpr double kLongestGapSeconds = 0.5;
// An estimate cannot see values, such as one long sequence among many short ones, and can be a
// hundred times too low. Restarting the server for a slow request is worse than finding a hang
// late.
constexpr double kEstimateMargin = 200;

}  // namespace

Watchdog::Watch::Watch(Watchdog& watchdog, const Job& job) : watchdog_(watchdog) {
  const absl::MutexLock lock(&watchdog_.mutex_);
  Watched watched = {&job};
  for (Watched& other : watchdog_.running_) {
    other.longest_beside = std::max(other.longest_beside, job.estimated_seconds());
    watched.longest_beside = std::max(watched.longest_beside, other.job->estimated_seconds());
  }
  position_ = watchdog_.running_.insert(watchdog_.running_.end(), watched);
}

Watchdog::Watch::~Watch() {
  const absl::MutexLock lock(&watchdog_.mutex_);
  watchdog_.running_.erase(position_);
}

Watchdog::Watchdog(double grace_seconds, std::function<void(const Status&)> on_hang)
    : grace_seconds_(grace_seconds), on_hang_(std::move(on_hang)) {
  if (grace_seconds > 0) thread_ = Periodically(kCheckInterval, [this] { Check(); });
}

std::string Watchdog::DescribeRunning() const {
  const absl::MutexLock lock(&mutex_);
  return absl::StrJoin(running_, " | ", [](std::string* text, const Watched& watched) {
    text->append(watched.job->Describe());
  });
}

void Watchdog::Check() {
  const Clock::time_point now = Clock::now();
  const double gap = ToMicros(now - std::exchange(last_check_, now)) * 1e-6;
  if (hang_.ok()) {
    hang_ = FindHung(std::min(gap, kLongestGapSeconds));
    if (hang_.ok()) return;
    on_hang_(hang_);
  }
  GiveUpOnRunning(hang_.WithContext("the device failed"));
}

void Watchdog::GiveUpOnRunning(const Status& answer) const {
  std::vector<Job::GiveUp> callers;
  {
    const absl::MutexLock lock(&mutex_);
    for (const Watched& watched : running_) callers.push_back(watched.job->give_up());
  }
  for (const Job::GiveUp& give_up : callers) give_up(answer);
}

Status Watchdog::FindHung(double passed_seconds) {
  const absl::MutexLock lock(&mutex_);
  for (Watched& watched : running_) {
    watched.seconds += passed_seconds;
    const double expected = watched.job->estimated_seconds() + watched.longest_beside;
    if (watched.seconds > grace_seconds_ + (kEstimateMargin * expected)) {
      return Internal("a request has not ended after ", std::round(watched.seconds * 10) / 10,
                      " seconds, so the watchdog takes it for hung");
    }
  }
  return {};
}

}  // namespace kernelserve::engine
