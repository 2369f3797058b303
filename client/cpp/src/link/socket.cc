#include "client/cpp/src/link/socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>

#include "proto/wire_channel.h"

namespace kernelserve::client::internal {
namespace {

// As gRPC's keepalive is set.
constexpr Seconds kPingAfter = std::chrono::milliseconds(wire::kPingIntervalMs);
constexpr Seconds kDeadAfter = 3 * kPingAfter;

}  // namespace

bool AwaitReady(const FileDescriptor& socket, bool reading, Deadline end) {
  pollfd wanted = {.fd = socket.get(), .events = reading ? int16_t{POLLIN} : int16_t{POLLOUT}};
  const auto wait = [&] {
    const int64_t nanos =
        std::chrono::nanoseconds(end - std::min(Deadline::clock::now(), end)).count();
    const timespec timeout = {nanos / 1'000'000'000, nanos % 1'000'000'000};
    return ppoll(&wanted, 1, &timeout, nullptr);
  };
  return TEMP_FAILURE_RETRY(wait()) > 0;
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
    if (is_last_tick) AwaitReady(socket_, reading, patience_.deadline);
    const ssize_t moved = transfer(is_last_tick ? MSG_DONTWAIT : 0);
    if (moved > 0) return static_cast<size_t>(moved);
    if (moved == 0 || (errno != EAGAIN && errno != EINTR)) return Dropped();

    const auto woken = std::chrono::steady_clock::now();
    if (patience_.stall_timeout && woken - progress_ > *patience_.stall_timeout) {
      return Stalled(*patience_.stall_timeout);
    }
    const Seconds silence = woken - start;
    if (silence > kDeadAfter)
      return Unavailable("it has been silent for ", kDeadAfter.count(), " s");
    if (silence > kPingAfter && std::exchange(may_ping, false)) KS_RETURN_IF_ERROR(Write(ping_));
  }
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
