// A thread that calls a function at intervals until it is destroyed.
#pragma once

#include <absl/synchronization/notification.h>
#include <absl/time/time.h>

#include <functional>
#include <thread>
#include <utility>

namespace kernelserve::engine {

inline std::jthread Periodically(absl::Duration interval, std::function<void()> chore) {
  return std::jthread([interval, chore = std::move(chore)](const std::stop_token& stop) {
    absl::Notification stopped;
    const std::stop_callback notify(stop, [&] { stopped.Notify(); });
    while (!stopped.WaitForNotificationWithTimeout(interval)) chore();
  });
}

}  // namespace kernelserve::engine
