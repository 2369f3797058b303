// The waits between one call's attempts.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>

#include "client/cpp/src/call.h"

namespace kernelserve::client::internal {

// Exponential backoff with jitter, so that refused clients do not all come back at once.
class Backoff {
 public:
  Backoff(const ClientOptions& options, absl::Time deadline)
      : retry_time_(options.retry_time), deadline_(deadline) {}

  // Sleeps for at least the refusal's hint. Returns false at once if that would pass the deadline,
  // or ClientOptions::retry_time since the first wait.
  bool Wait(const Status& refusal) {
    constexpr int32_t kDefaultHintMs = 100;
    if (waits_ == 0) deadline_ = std::min(deadline_, DeadlineAfter(retry_time_));
    const int32_t hint_ms =
        refusal.retry_after_ms() > 0 ? refusal.retry_after_ms() : kDefaultHintMs;
    std::random_device random;
    const double jitter = std::uniform_real_distribution(1.0, 1.5)(random);
    const absl::Duration wait = absl::Milliseconds(hint_ms * std::exp2(waits_++) * jitter);
    if (absl::Now() + wait >= deadline_) return false;
    absl::SleepFor(wait);
    return true;
  }

 private:
  Seconds retry_time_;
  absl::Time deadline_;
  int waits_ = 0;
};

}  // namespace kernelserve::client::internal
