#include "client/cpp/src/link/pool.h"

namespace kernelserve::client::internal {
namespace {

constexpr int kMostLinks = 32;

std::string AuthorityOf(const Endpoint& endpoint) {
  if (!SocketPath(endpoint.address).empty()) return "localhost";
  return endpoint.name.empty() ? endpoint.address : endpoint.name;
}

}  // namespace

LinkPool::LinkPool(const Endpoint& endpoint)
    : address_(endpoint.address), authority_(AuthorityOf(endpoint)) {}

LinkPool::Loan LinkPool::Start(const CallHead& head, const Patience& patience) {
  {
    const std::scoped_lock lock(mutex_);
    if (lent_ == kMostLinks) return nullptr;
    ++lent_;
  }
  std::unique_ptr<Link> link = TakeIdle();
  while (link && !link->Resume()) link = TakeIdle();
  if (!link) link = Open(patience.deadline);
  if (!link) {
    EndLoan(nullptr);
    return nullptr;
  }
  link->Start(head, patience);
  return {link.release(), [this](Link* lent) { EndLoan(std::unique_ptr<Link>(lent)); }};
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
  return link;
}

std::unique_ptr<Link> LinkPool::Open(Deadline deadline) const {
  Result<FileDescriptor> socket = ConnectTo(address_, deadline);
  return socket.ok() ? std::make_unique<Link>(*std::move(socket), authority_) : nullptr;
}

void LinkPool::EndLoan(std::unique_ptr<Link> link) {
  const std::scoped_lock lock(mutex_);
  --lent_;
  if (link && link->is_idle()) idle_.push_back({std::move(link)});
}

}  // namespace kernelserve::client::internal
