// A thread that does a chore at intervals until it is destroyed.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "server/engine/limits.h"

namespace kernelserve::engine {

inline std::jthread Periodically(Clock::duration interval, std::function<void()> chore) {
  return std::jthread([interval, chore = std::move(chore)](const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any never;
    std::unique_lock lock(mutex);
    while (!never.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) chore();
  });
}

}  // namespace kernelserve::engine
