// Who sent a request, and how the answer goes back.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "kernelserve/status.h"
#include "server/engine/common/limits.h"

namespace kernelserve::engine {

class Session;

// Called once, on one of the engine's threads or from Engine::RunInline, and never from inside
// another call to the engine.
template <typename T>
using Callback = std::function<void(Result<T>)>;

// For an error that comes before any of a request has run. A shortage or an outage could also come
// afterwards, so those two get the reason that tells a client that it is safe to try again.
inline Status NotRun(const Status& status) {
  const bool retriable =
      status.code() == StatusCode::kResourceExhausted || status.code() == StatusCode::kUnavailable;
  return retriable ? status.WithReason(ErrorReason::kNotRun) : status;
}

enum class Priority : uint8_t { kLow, kNormal, kHigh };

// Which shared memory a caller may register and use.
enum class Sharing : uint8_t {
  kNone,
  kProven,  // Only a descriptor: a key or an IPC handle can be guessed.
  kAny,
};

// Who asks, and for how long the answer is wanted.
struct Caller {
  std::shared_ptr<Session> session;
  Clock::time_point arrival = Clock::now();
  Clock::time_point deadline = Clock::time_point::max();
  // Set through Engine::Cancel. One flag may serve many requests; null cannot be cancelled.
  std::shared_ptr<std::atomic<bool>> cancelled = nullptr;

  // The device's time is shared fairly between clients: the identity if there is one, else the
  // named session, else the peer's host.
  std::string client = {};
  Priority priority = Priority::kNormal;
  Sharing sharing = Sharing::kNone;
  // It calls Engine::RunInline right after the request is admitted, so no stream worker is woken
  // for that.
  bool runs_inline = false;
  // Marks the tensors that the request makes, for TensorStore::ReleaseByKeys.
  std::string release_key = {};

  Status CheckMayShare() const {
    if (sharing != Sharing::kNone) return {};
    return PermissionDenied(
        "shared memory is allowed only on the server's Unix socket (serve --socket), unless it "
        "runs with --share-over-network");
  }

  // An error once the answer is no longer wanted.
  Status StillWaiting(Clock::time_point now = Clock::now()) const {
    if (now >= deadline) return DeadlineExceeded("the deadline passed");
    if (cancelled && *cancelled) return Cancelled("the call was cancelled");
    return {};
  }
};

}  // namespace kernelserve::engine
