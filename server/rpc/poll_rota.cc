#include "server/rpc/poll_rota.h"

#include <algorithm>
#include <chrono>

namespace kernelserve::rpc {
namespace {

constexpr int kLoneCallsForSolo = 8;
constexpr int kFewThreads = 3;
constexpr uint64_t kEventsAfterHeavyWork = 64;
constexpr auto kWatchInterval = std::chrono::milliseconds(5);

}  // namespace

void PollRota::NoteEvent() { ++events_; }

void PollRota::NoteLoneCall() {
  if (lone_calls_ < kLoneCallsForSolo) ++lone_calls_;
}

void PollRota::NoteCrowd() {
  lone_calls_ = 0;
  WakeIfShort();
}

void PollRota::NoteHeavyWork() {
  heavy_until_ = events_ + kEventsAfterHeavyWork;
  WakeIfShort();
}

int PollRota::Wanted() const {
  if (events_ < heavy_until_) return threads_;
  return lone_calls_ >= kLoneCallsForSolo ? 1 : std::min(kFewThreads, threads_);
}

void PollRota::WakeIfShort() {
  if (awake_ >= Wanted()) return;
  const std::scoped_lock lock(mutex_);
  wake_.notify_all();
}

void PollRota::Rest() {
  std::unique_lock lock(mutex_);
  --awake_;
  const auto needed = [this] { return awake_ < Wanted(); };
  wake_.wait(lock, [&] { return needed() || !watched_; });
  if (!needed()) {
    watched_ = true;
    for (uint64_t seen = events_; !wake_.wait_for(lock, kWatchInterval, needed); seen = events_) {
      if (events_ == seen) heavy_until_ = seen + kEventsAfterHeavyWork;
    }
    watched_ = false;
    wake_.notify_all();
  }
  ++awake_;
}

}  // namespace kernelserve::rpc
