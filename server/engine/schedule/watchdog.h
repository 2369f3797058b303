// Knows which jobs are on the device, and notices one that will never end.
#pragma once

#include <absl/synchronization/mutex.h>

#include <functional>
#include <list>
#include <string>
#include <thread>

#include "server/engine/schedule/job.h"

namespace kernelserve::engine {

// Safe to call from any thread.
class Watchdog {
 private:
  struct Watched {
    const Job* job = nullptr;
    double seconds = 0;         // Since it started.
    double longest_beside = 0;  // The largest estimate that has shared the device with it.
  };

 public:
  // Lasts for as long as the job runs.
  class Watch {
   public:
    Watch(Watchdog& watchdog, const Job& job);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    Watchdog& watchdog_;
    std::list<Watched>::iterator position_;
  };

  // `on_hang` is called at most once, on the watchdog's thread. After it, every running job's
  // caller is answered. With `grace_seconds` of 0, nothing counts as hung.
  Watchdog(double grace_seconds, std::function<void(const Status&)> on_hang);

  // The operators and shapes of everything that runs. A fault shows on every stream, so any of
  // them may have caused it.
  std::string DescribeRunning() const;
  // Answers their callers, without waiting for the jobs.
  void GiveUpOnRunning(const Status& answer) const;

 private:
  void Check();
  Status FindHung(double passed_seconds);

  const double grace_seconds_;
  const std::function<void(const Status&)> on_hang_;
  Clock::time_point last_check_ = Clock::now();
  Status hang_;

  mutable absl::Mutex mutex_;
  std::list<Watched> running_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace kernelserve::engine
