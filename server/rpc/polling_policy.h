// How many of a completion queue's threads poll it.
#pragma once

#include <absl/synchronization/mutex.h>

#include <atomic>
#include <cstdint>

namespace kernelserve::rpc {

// gRPC passes its polling from thread to thread at each event, which costs a wake-up and a cold
// cache, so small calls go faster on few threads. One polls while calls come one at a time, and a
// few while they overlap. All do while there is heavy work, or when no event has come for some
// milliseconds, since those that were polling may be stuck.
class PollingPolicy {
 public:
  explicit PollingPolicy(int threads) : threads_(threads), awake_(threads) {}

  bool single_threaded() const { return Wanted() == 1; }
  bool has_poller() const { return polling_ > 0; }

  void NoteEvent();
  void NoteLoneCall();
  void NoteOverlappingCalls();
  void NoteHeavyWork();

  // Calls `poll` and returns its result, but first parks this thread if the others can cope.
  template <typename Poll>
  bool PollOrPark(const Poll& poll) {
    if (has_poller() && awake_ > Wanted()) Park();
    ++polling_;
    const bool result = poll();
    --polling_;
    return result;
  }

 private:
  int Wanted() const;
  void WakeIfShort();
  void Park();

  const int threads_;
  std::atomic<int> awake_;
  std::atomic<int> polling_ = 0;
  std::atomic<int> lone_calls_ = 0;  // In a row.
  std::atomic<uint64_t> events_ = 0;
  std::atomic<uint64_t> heavy_until_ = 0;  // A count of events.
  absl::Mutex mutex_;
  absl::CondVar wake_;
  bool watched_ ABSL_GUARDED_BY(mutex_) = false;  // A parked thread checks that events still come.
};

}  // namespace kernelserve::rpc
