#include "server/rpc/polling_policy.h"

#include <absl/time/time.h>

#include <algorithm>

namespace kernelserve::rpc {
namespace {

constexpr int kLoneCallsForOneThread = 8;
constexpr int kFewThreads = 3;
constexpr uint64_t kEventsAfterHeavyWork = 64;
constexpr absl::Duration kWatchInterval = absl::Milliseconds(5);

}  // namespace

void PollingPolicy::NoteEvent() { ++events_; }

void PollingPolicy::NoteLoneCall() {
  if (lone_calls_ < kLoneCallsForOneThread) ++lone_calls_;
}

void PollingPolicy::NoteOverlappingCalls() {
  lone_calls_ = 0;
  WakeIfShort();
}

void PollingPolicy::NoteHeavyWork() {
  heavy_until_ = events_ + kEventsAfterHeavyWork;
  WakeIfShort();
}

int PollingPolicy::Wanted() const {
  if (events_ < heavy_until_) return threads_;
  return lone_calls_ >= kLoneCallsForOneThread ? 1 : std::min(kFewThreads, threads_);
}

void PollingPolicy::WakeIfShort() {
  if (awake_ >= Wanted()) return;
  const absl::MutexLock lock(&mutex_);
  wake_.SignalAll();
}

// One parked thread wakes now and then, to see that events still come.
void PollingPolicy::Park() {
  const absl::MutexLock lock(&mutex_);
  --awake_;
  const auto needed = [this] { return awake_ < Wanted(); };
  while (watched_ && !needed()) wake_.Wait(&mutex_);
  if (!needed()) {
    watched_ = true;
    while (!needed()) {
      const uint64_t seen = events_;
      const bool timed_out = wake_.WaitWithTimeout(&mutex_, kWatchInterval);
      if (timed_out && events_ == seen) heavy_until_ = seen + kEventsAfterHeavyWork;
    }
    watched_ = false;
    wake_.SignalAll();
  }
  ++awake_;
}

}  // namespace kernelserve::rpc
