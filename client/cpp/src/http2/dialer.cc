#include "client/cpp/src/http2/dialer.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>

#include "client/cpp/src/endpoint.h"
#include "client/cpp/src/http2/socket.h"

namespace kernelserve::client::internal {
namespace {

template <typename Value>
bool SetOption(const FileDescriptor& socket, int level, int name, const Value& value) {
  return setsockopt(socket.get(), level, name, &value, sizeof(value)) == 0;
}

Status ConnectError(int error) {
  const std::string text = "cannot connect: " + std::generic_category().message(error);
  // EAGAIN is a Unix socket's full backlog.
  if (error == EMFILE || error == ENFILE || error == EAGAIN) return ResourceExhausted(text);
  const bool is_refusal = error == ECONNREFUSED || error == ENOENT;
  return is_refusal ? MarkNotRun(Unavailable(text)) : Unavailable(text);
}

}  // namespace

Result<FileDescriptor> Dialer::ConnectPeer(const void* address, socklen_t size,
                                           absl::Time deadline) const {
  const auto* const peer = static_cast<const sockaddr*>(address);
  FileDescriptor made(socket(peer->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!made.valid()) return ConnectError(errno);
  if (connect(made.get(), peer, size) != 0) {
    if (errno != EINPROGRESS) return ConnectError(errno);
    const absl::Time end = std::min(deadline, absl::Now() + timeout_);
    if (!AwaitReady(made, /*reading=*/false, end)) {
      return end == deadline ? DeadlinePassed() : ConnectError(ETIMEDOUT);
    }
    int error = 0;
    socklen_t error_size = sizeof(error);
    if (getsockopt(made.get(), SOL_SOCKET, SO_ERROR, &error, &error_size) != 0) error = errno;
    if (error != 0) return ConnectError(error);
  }
  const timeval tick = absl::ToTimeval(Socket::kTick);
  if (fcntl(made.get(), F_SETFL, 0) != 0 || !SetOption(made, SOL_SOCKET, SO_RCVTIMEO, tick) ||
      !SetOption(made, SOL_SOCKET, SO_SNDTIMEO, tick)) {
    return ConnectError(errno);
  }
  if (peer->sa_family != AF_UNIX) {
    SetOption(made, IPPROTO_TCP, TCP_NODELAY, 1);
    // Closing with a reset frees the port at once, and drops what an abandoned call left unsent.
    SetOption(made, SOL_SOCKET, SO_LINGER, linger{1, 0});
  }
  return made;
}

Result<FileDescriptor> Dialer::Connect(absl::Time deadline) {
  if (const std::string_view path = SocketPath(address_); !path.empty()) {
    sockaddr_un peer = {.sun_family = AF_UNIX};
    path.copy(peer.sun_path, sizeof(peer.sun_path) - 1);
    return ConnectPeer(&peer, sizeof(peer), deadline);
  }
  mutex_.Lock();
  const std::optional<Peer> known = known_;
  mutex_.Unlock();
  if (known) {
    Result<FileDescriptor> made = ConnectPeer(&known->address, known->size, deadline);
    if (made.status().code() == StatusCode::kUnavailable) {
      const absl::MutexLock lock(&mutex_);
      known_.reset();
    }
    return made;
  }
  KS_ASSIGN_OR_RETURN(const HostRecords records, LookUpHost(address_));
  for (const addrinfo* record = records.get();; record = record->ai_next) {
    Result<FileDescriptor> made = ConnectPeer(record->ai_addr, record->ai_addrlen, deadline);
    if (made.ok()) {
      const absl::MutexLock lock(&mutex_);
      known_ = Peer{.size = record->ai_addrlen};
      std::memcpy(&known_->address, record->ai_addr, record->ai_addrlen);
    }
    if (made.ok() || record->ai_next == nullptr) return made;
  }
}

}  // namespace kernelserve::client::internal
