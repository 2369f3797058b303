// The links of one client to one server.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/src/endpoint.h"
#include "client/cpp/src/link/link.h"

namespace kernelserve::client::internal {

// Thread-safe. It must outlive what it lends.
class LinkPool {
 public:
  using Loan = std::unique_ptr<Link, std::function<void(Link*)>>;

  explicit LinkPool(const Endpoint& endpoint);

  // A link on which the call has started. Null when all are busy or none can be opened: nothing
  // has then been sent, and a gRPC channel can carry the call or say what is wrong.
  Loan Start(const CallHead& head, const Patience& patience);

  void CloseIdle(Seconds idle_for = Seconds(0));

 private:
  struct Idle {
    std::unique_ptr<Link> link;
    std::chrono::steady_clock::time_point since = std::chrono::steady_clock::now();
  };

  std::unique_ptr<Link> TakeIdle();
  std::unique_ptr<Link> Open(Deadline deadline) const;
  // Null for a loan that came to nothing.
  void EndLoan(std::unique_ptr<Link> link);

  const std::string address_;
  const std::string authority_;
  std::mutex mutex_;
  std::vector<Idle> idle_;  // The newest last.
  int lent_ = 0;
};

}  // namespace kernelserve::client::internal
