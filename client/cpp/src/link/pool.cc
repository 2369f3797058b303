#include "client/cpp/src/link/pool.h"

#include <algorithm>
#include <utility>

namespace kernelserve::client::internal {
namespace {

constexpr int kMostLinks = 32;
constexpr Seconds kRedialPeriod(0.1);

std::string AuthorityOf(const Endpoint& endpoint) {
  if (!SocketPath(endpoint.address).empty()) return "localhost";
  return endpoint.name.empty() ? endpoint.address : endpoint.name;
}

}  // namespace

LinkPool::LinkPool(const Endpoint& endpoint)
    : dialer_(endpoint.address), authority_(AuthorityOf(endpoint)) {}

Result<LinkPool::Loan> LinkPool::Start(const CallHead& head, const Patience& patience) {
  std::unique_lock lock(mutex_);
  if (borrowers_ == kMostLinks) return Loan();
  ++borrowers_;
  lock.unlock();
  Result<std::unique_ptr<Link>> link = Find(patience);
  if (!link.ok()) {
    lock.lock();
    --borrowers_;
    const StatusCode code = link.status().code();
    if (code == StatusCode::kDeadlineExceeded || code == StatusCode::kCancelled)
      return link.status();
    return Loan();
  }
  (*link)->Start(head, patience);
  return Loan((*link).release(), [this](Link* lent) { EndLoan(std::unique_ptr<Link>(lent)); });
}

void LinkPool::CloseIdle(Seconds idle_for) {
  const auto now = std::chrono::steady_clock::now();
  const std::scoped_lock lock(mutex_);
  std::erase_if(idle_, [&](const Idle& idle) { return now - idle.since >= idle_for; });
}

std::unique_ptr<Link> LinkPool::TakeIdle() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) return nullptr;
  std::unique_ptr<Link> link = std::move(idle_.back().link);
  idle_.pop_back();
  ++out_;
  return link;
}

Result<std::unique_ptr<Link>> LinkPool::Open(const Patience& patience) {
  KS_ASSIGN_OR_RETURN(FileDescriptor socket, dialer_.Connect(patience.deadline));
  auto link = std::make_unique<Link>(std::move(socket), authority_);
  const Status greeted = link->Greet(patience);
  if (greeted.ok()) {
    const std::scoped_lock lock(mutex_);
    ++out_;
    return link;
  }
  // A server at its limit accepts the connection, and closes it.
  return greeted.code() == StatusCode::kUnavailable ? ResourceExhausted(greeted.message())
                                                    : greeted;
}

// Without room for a link there is none for a channel either, so calls take turns on the open ones.
Result<std::unique_ptr<Link>> LinkPool::Find(const Patience& patience) {
  while (true) {
    while (std::unique_ptr<Link> link = TakeIdle()) {
      if (link->Resume()) return link;
      const std::scoped_lock lock(mutex_);
      --out_;
    }
    Result<std::unique_ptr<Link>> link = Open(patience);
    if (link.status().code() != StatusCode::kResourceExhausted) return link;
    if (!AwaitReturn(patience.deadline)) return link;
    if (Deadline::clock::now() >= patience.deadline) return DeadlinePassed();
  }
}

bool LinkPool::AwaitReturn(Deadline deadline) {
  std::unique_lock lock(mutex_);
  if (!idle_.empty()) return true;
  if (out_ == 0) return false;
  returned_.wait_until(lock, std::min(deadline, DeadlineAfter(kRedialPeriod)));
  return true;
}

void LinkPool::EndLoan(std::unique_ptr<Link> link) {
  const std::scoped_lock lock(mutex_);
  --borrowers_;
  --out_;
  if (link->is_idle()) idle_.push_back({std::move(link)});
  returned_.notify_one();
}

}  // namespace kernelserve::client::internal
