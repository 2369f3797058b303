#include "client/cpp/src/link/socket.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <climits>

#include "client/cpp/src/endpoint.h"
#include "proto/wire_channel.h"

namespace kernelserve::client::internal {
namespace {

// For each address of a host. gRPC, which waits longer, gets the call after that.
constexpr Seconds kConnectTime(2);
// The kernel ends each wait after this long. That spares a poll before each read, and lets one
// read take a whole chunk.
constexpr std::chrono::microseconds kTick(100'000);
// As gRPC's keepalive is set.
constexpr Seconds kPingAfter = std::chrono::milliseconds(wire::kPingIntervalMs);
constexpr Seconds kDeadAfter = 3 * kPingAfter;

bool AwaitReady(int socket, bool reading, Deadline end) {
  const int64_t nanos = std::max<int64_t>(
      std::chrono::duration_cast<std::chrono::nanoseconds>(end - Deadline::clock::now()).count(),
      0);
  const timespec timeout = {nanos / 1'000'000'000, nanos % 1'000'000'000};
  pollfd wanted = {.fd = socket, .events = reading ? int16_t{POLLIN} : int16_t{POLLOUT}};
  return ppoll(&wanted, 1, &timeout, nullptr) > 0;
}

template <typename Value>
bool SetOption(const FileDescriptor& socket, int level, int name, const Value& value) {
  return setsockopt(socket.get(), level, name, &value, sizeof(value)) == 0;
}

Result<FileDescriptor> ConnectPeer(const sockaddr* peer, socklen_t size, Deadline deadline) {
  FileDescriptor made(socket(peer->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!made.valid()) return Unavailable(LastError());
  if (connect(made.get(), peer, size) != 0) {
    if (errno != EINPROGRESS) return Unavailable(LastError());
    int error = 0;
    socklen_t error_size = sizeof(error);
    if (!AwaitReady(made.get(), false, std::min(deadline, DeadlineAfter(kConnectTime))) ||
        getsockopt(made.get(), SOL_SOCKET, SO_ERROR, &error, &error_size) != 0 || error != 0) {
      return Unavailable("it took no connection");
    }
  }
  const timeval tick = {0, kTick.count()};
  if (fcntl(made.get(), F_SETFL, 0) != 0 || !SetOption(made, SOL_SOCKET, SO_RCVTIMEO, tick) ||
      !SetOption(made, SOL_SOCKET, SO_SNDTIMEO, tick)) {
    return Unavailable(LastError());
  }
  if (peer->sa_family != AF_UNIX) {
    SetOption(made, IPPROTO_TCP, TCP_NODELAY, 1);
    // Closing with a reset frees the port at once, and drops what an abandoned call left unsent.
    SetOption(made, SOL_SOCKET, SO_LINGER, linger{1, 0});
  }
  return made;
}

}  // namespace

Result<FileDescriptor> ConnectTo(const std::string& address, Deadline deadline) {
  if (const std::string_view path = SocketPath(address); !path.empty()) {
    sockaddr_un peer = {.sun_family = AF_UNIX};
    path.copy(peer.sun_path, sizeof(peer.sun_path) - 1);
    return ConnectPeer(reinterpret_cast<const sockaddr*>(&peer), sizeof(peer), deadline);
  }
  KS_ASSIGN_OR_RETURN(const HostRecords records, LookUpHost(address));
  for (const addrinfo* record = records.get();; record = record->ai_next) {
    Result<FileDescriptor> made = ConnectPeer(record->ai_addr, record->ai_addrlen, deadline);
    if (made.ok() || record->ai_next == nullptr) return made;
  }
}

Socket::Socket(FileDescriptor connected, std::string ping)
    : socket_(std::move(connected)), ping_(std::move(ping)) {}

template <typename Transfer>
Result<size_t> Socket::Await(bool reading, const Transfer& transfer) {
  const auto start = std::chrono::steady_clock::now();
  for (bool may_ping = reading;;) {
    if (patience_.abandoned != nullptr && *patience_.abandoned) return Cancelled("it was given up");
    const Deadline now = Deadline::clock::now();
    if (now >= patience_.deadline) return DeadlinePassed();
    const bool is_last_tick = patience_.deadline - now < kTick;
    if (is_last_tick) AwaitReady(socket_.get(), reading, patience_.deadline);
    const ssize_t moved = transfer(is_last_tick ? MSG_DONTWAIT : 0);
    if (moved > 0) return static_cast<size_t>(moved);
    if (moved == 0 || (errno != EAGAIN && errno != EINTR)) return Dropped();

    const Seconds silence = std::chrono::steady_clock::now() - start;
    KS_RETURN_IF_ERROR(CheckSilence(silence));
    if (silence > kPingAfter && std::exchange(may_ping, false)) KS_RETURN_IF_ERROR(Write(ping_));
  }
}

Status Socket::CheckSilence(Seconds silence) const {
  if (patience_.stall_timeout && silence > *patience_.stall_timeout) {
    return Stalled(*patience_.stall_timeout);
  }
  if (silence > kDeadAfter) return Unavailable("it has been silent for ", kDeadAfter.count(), " s");
  return {};
}

bool Socket::HasInput() {
  if (!unread_.empty()) return true;
  const ssize_t size = recv(socket_.get(), buffer_.data(), buffer_.size(), MSG_DONTWAIT);
  if (size < 0) return errno != EAGAIN && errno != EINTR;
  unread_ = std::span(buffer_).first(size);
  return true;
}

Status Socket::Read(std::span<char> destination) {
  while (!destination.empty()) {
    size_t size = std::min(destination.size(), unread_.size());
    if (size > 0) {
      std::copy_n(unread_.data(), size, destination.data());
      unread_ = unread_.subspan(size);
    } else if (destination.size() >= buffer_.size()) {
      const auto receive = [&](int flags) {
        return recv(socket_.get(), destination.data(), destination.size(),
                    flags == 0 ? MSG_WAITALL : flags);
      };
      KS_ASSIGN_OR_RETURN(size, Await(true, receive));
    } else {
      const auto receive = [&](int flags) {
        return recv(socket_.get(), buffer_.data(), buffer_.size(), flags);
      };
      KS_ASSIGN_OR_RETURN(const size_t buffered, Await(true, receive));
      unread_ = std::span(buffer_).first(buffered);
    }
    destination = destination.subspan(size);
  }
  return {};
}

Status Socket::Write(std::span<iovec> pieces) {
  for (size_t sent = 0;;) {
    for (; !pieces.empty() && sent >= pieces[0].iov_len; pieces = pieces.subspan(1)) {
      sent -= pieces[0].iov_len;
    }
    if (pieces.empty()) return {};
    pieces[0] = {static_cast<char*>(pieces[0].iov_base) + sent, pieces[0].iov_len - sent};
    const msghdr message = {.msg_iov = pieces.data(),
                            .msg_iovlen = std::min<size_t>(pieces.size(), IOV_MAX)};
    const auto transmit = [&](int flags) {
      return sendmsg(socket_.get(), &message, flags | MSG_NOSIGNAL);
    };
    KS_ASSIGN_OR_RETURN(sent, Await(false, transmit));
  }
}

Status Socket::Write(std::string_view bytes) {
  iovec piece = {const_cast<char*>(bytes.data()), bytes.size()};
  return Write({&piece, 1});
}

}  // namespace kernelserve::client::internal
