// The links of one client to one server.
#pragma once

#include <absl/synchronization/mutex.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "client/cpp/src/endpoint.h"
#include "client/cpp/src/http2/connection.h"
#include "client/cpp/src/http2/dialer.h"

namespace kernelserve::client::internal {

// Thread-safe. It must outlive its leases.
class Http2Pool {
 public:
  // Gives the link back when it is destroyed.
  using Lease = std::unique_ptr<Http2Connection, std::function<void(Http2Connection*)>>;

  // Without `tls`, the links are plain.
  Http2Pool(const Endpoint& endpoint, TlsContext tls, absl::Duration connect_timeout);

  // An idle link or a new one. Null when the most links are in use, or when there is no room for a
  // first one, so that a channel must carry the call.
  Result<Lease> Acquire(const Timeouts& timeouts);

  void CloseIdle(absl::Duration idle_for = absl::ZeroDuration());

 private:
  struct Idle {
    std::unique_ptr<Http2Connection> link;
    absl::Time since = absl::Now();
  };

  std::unique_ptr<Http2Connection> TakeIdle();
  // RESOURCE_EXHAUSTED when either end has no room for another connection.
  Result<std::unique_ptr<Http2Connection>> Open(const Timeouts& timeouts);
  Result<std::unique_ptr<Http2Connection>> Find(const Timeouts& timeouts);
  // Waits a moment for a link to come back. False if none is leased.
  bool AwaitReturn(absl::Time deadline);
  void Return(std::unique_ptr<Http2Connection> link);

  Dialer dialer_;
  const std::string authority_;
  const TlsContext tls_;
  absl::Mutex mutex_;
  absl::CondVar returned_;
  std::vector<Idle> idle_ ABSL_GUARDED_BY(mutex_);  // The newest is last.
  int leased_ ABSL_GUARDED_BY(mutex_) = 0;
  int callers_ ABSL_GUARDED_BY(mutex_) = 0;  // Those with a lease, and those that wait for one.
};

}  // namespace kernelserve::client::internal
