// The links of one client to one server.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/src/endpoint.h"
#include "client/cpp/src/link/dialer.h"
#include "client/cpp/src/link/link.h"

namespace kernelserve::client::internal {

// Thread-safe. It must outlive what it lends.
class LinkPool {
 public:
  using Loan = std::unique_ptr<Link, std::function<void(Link*)>>;

  explicit LinkPool(const Endpoint& endpoint);

  // A link on which the call has started. Null when all are busy or none can be opened: nothing
  // has then been sent, and a gRPC channel can carry the call or say what is wrong. Fails only when
  // patience runs out.
  Result<Loan> Start(const CallHead& head, const Patience& patience);

  void CloseIdle(Seconds idle_for = Seconds(0));

 private:
  struct Idle {
    std::unique_ptr<Link> link;
    std::chrono::steady_clock::time_point since = std::chrono::steady_clock::now();
  };

  std::unique_ptr<Link> TakeIdle();
  // RESOURCE_EXHAUSTED when either end has no room for another connection.
  Result<std::unique_ptr<Link>> Open(const Patience& patience);
  Result<std::unique_ptr<Link>> Find(const Patience& patience);
  // Waits a moment for a link to come back. False if none is out.
  bool AwaitReturn(Deadline deadline);
  void EndLoan(std::unique_ptr<Link> link);

  Dialer dialer_;
  const std::string authority_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<Idle> idle_;  // The newest last.
  int borrowers_ = 0;       // With those that are still looking for a link.
  int out_ = 0;             // Open links that are not idle.
};

}  // namespace kernelserve::client::internal
