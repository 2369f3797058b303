#include "client/cpp/src/http2/pool.h"

#include <algorithm>
#include <utility>

namespace kernelserve::client::internal {
namespace {

constexpr int kMaxLinks = 32;
constexpr absl::Duration kRedialPeriod = absl::Milliseconds(100);

std::string AuthorityOf(const Endpoint& endpoint) {
  if (!SocketPath(endpoint.address).empty()) return "localhost";
  return endpoint.name.empty() ? endpoint.address : endpoint.name;
}

}  // namespace

Http2Pool::Http2Pool(const Endpoint& endpoint, TlsContext tls, absl::Duration connect_timeout)
    : dialer_(endpoint.address, connect_timeout),
      authority_(AuthorityOf(endpoint)),
      tls_(std::move(tls)) {}

Result<Http2Pool::Lease> Http2Pool::Acquire(const Timeouts& timeouts) {
  {
    const absl::MutexLock lock(&mutex_);
    if (callers_ == kMaxLinks) return Lease();
    ++callers_;
  }
  Result<std::unique_ptr<Http2Connection>> link = Find(timeouts);
  if (link.ok()) {
    return Lease((*link).release(),
                 [this](Http2Connection* used) { Return(std::unique_ptr<Http2Connection>(used)); });
  }
  const absl::MutexLock lock(&mutex_);
  --callers_;
  if (link.status().code() == StatusCode::kResourceExhausted) return Lease();
  return link.status();
}

void Http2Pool::CloseIdle(absl::Duration idle_for) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = absl::Now();
  std::erase_if(idle_, [&](const Idle& idle) { return now - idle.since >= idle_for; });
}

std::unique_ptr<Http2Connection> Http2Pool::TakeIdle() {
  const absl::MutexLock lock(&mutex_);
  if (idle_.empty()) return nullptr;
  std::unique_ptr<Http2Connection> link = std::move(idle_.back().link);
  idle_.pop_back();
  ++leased_;
  return link;
}

Result<std::unique_ptr<Http2Connection>> Http2Pool::Open(const Timeouts& timeouts) {
  KS_ASSIGN_OR_RETURN(FileDescriptor socket, dialer_.Connect(timeouts.deadline));
  auto link = std::make_unique<Http2Connection>(std::move(socket), authority_, tls_);
  const Status status = link->Handshake(timeouts);
  // A server at its limit accepts the connection, and closes it.
  if (status.code() == StatusCode::kUnavailable && !link->tls_has_failed()) {
    return ResourceExhausted(status.message());
  }
  KS_RETURN_IF_ERROR(status);
  const absl::MutexLock lock(&mutex_);
  ++leased_;
  return link;
}

// Without room for a link there is none for a new channel, so calls take turns on the open links.
Result<std::unique_ptr<Http2Connection>> Http2Pool::Find(const Timeouts& timeouts) {
  while (true) {
    while (std::unique_ptr<Http2Connection> link = TakeIdle()) {
      if (link->Resume()) return link;
      const absl::MutexLock lock(&mutex_);
      --leased_;
    }
    Result<std::unique_ptr<Http2Connection>> link = Open(timeouts);
    if (link.status().code() != StatusCode::kResourceExhausted) return link;
    if (!AwaitReturn(timeouts.deadline)) return link;
    if (absl::Now() >= timeouts.deadline) return DeadlinePassed();
  }
}

bool Http2Pool::AwaitReturn(absl::Time deadline) {
  const absl::MutexLock lock(&mutex_);
  if (!idle_.empty()) return true;
  if (leased_ == 0) return false;
  returned_.WaitWithDeadline(&mutex_, std::min(deadline, absl::Now() + kRedialPeriod));
  return true;
}

void Http2Pool::Return(std::unique_ptr<Http2Connection> link) {
  const absl::MutexLock lock(&mutex_);
  --callers_;
  --leased_;
  if (link->is_idle()) idle_.push_back({std::move(link)});
  returned_.Signal();
}

}  // namespace kernelserve::client::internal
