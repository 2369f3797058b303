#include "client/cpp/src/http2/socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>

#include "proto/wire_channel.h"

namespace kernelserve::client::internal {
namespace {

// These match a channel's keepalive settings.
constexpr absl::Duration kPingAfter = absl::Milliseconds(wire::kPingIntervalMs);
constexpr absl::Duration kDeadAfter = absl::Milliseconds(3 * wire::kPingIntervalMs);

bool WouldBlock(ssize_t result) { return result < 0 && (errno == EAGAIN || errno == EINTR); }

}  // namespace

bool AwaitReady(const FileDescriptor& socket, bool reading, absl::Time end) {
  pollfd wanted = {.fd = socket.get(), .events = reading ? int16_t{POLLIN} : int16_t{POLLOUT}};
  const auto wait = [&] {
    const timespec timeout = absl::ToTimespec(std::max(end - absl::Now(), absl::ZeroDuration()));
    return ppoll(&wanted, 1, &timeout, nullptr);
  };
  return TEMP_FAILURE_RETRY(wait()) > 0;
}

Status Socket::Handshake() {
  if (!tls_) return {};
  return tls_->Handshake([this](std::span<char> bytes) { return SendRaw(bytes); },
                         [this](std::span<char> room) { return ReceiveRaw(room, /*fill=*/false); });
}

Result<size_t> Socket::Receive(std::span<char> destination, bool fill) {
  if (!tls_) return ReceiveRaw(destination, fill);
  return tls_->Read(destination,
                    [this](std::span<char> room) { return ReceiveRaw(room, /*fill=*/false); });
}

Result<size_t> Socket::ReceiveWithoutWaiting(std::span<char> destination) {
  if (!tls_) return ReceiveRawWithoutWaiting(destination);
  return tls_->Read(destination,
                    [this](std::span<char> room) { return ReceiveRawWithoutWaiting(room); });
}

Status Socket::Send(std::span<iovec> pieces) {
  if (!tls_) return SendRaw(pieces);
  return tls_->Write(pieces, [this](std::span<char> bytes) { return SendRaw(bytes); });
}

Result<size_t> Socket::Await(bool reading, absl::FunctionRef<ssize_t(int)> transfer) {
  while (true) {
    if (timeouts_.cancelled != nullptr && *timeouts_.cancelled) return Cancelled("it was given up");
    const absl::Time start = absl::Now();
    if (start >= timeouts_.deadline) return DeadlinePassed();
    const bool is_last_tick = start + kTick > timeouts_.deadline;
    if (is_last_tick) AwaitReady(socket_, reading, timeouts_.deadline);
    const ssize_t moved = transfer(is_last_tick ? MSG_DONTWAIT : 0);
    if (moved > 0) {
      silent_for_ = absl::ZeroDuration();
      return static_cast<size_t>(moved);
    }
    if (!WouldBlock(moved)) return Dropped();

    // A longer wait means that this process was paused, which is not the peer's fault.
    const absl::Duration waited = std::min(absl::Now() - start, 2 * kTick);
    const bool was_ping_due = silent_for_ > kPingAfter;
    stalled_for_ += waited;
    silent_for_ += waited;
    if (stalled_for_ > timeouts_.stall) return Stalled(timeouts_.stall);
    if (silent_for_ > kDeadAfter) {
      return Unavailable("it has been silent for ", absl::ToInt64Seconds(kDeadAfter), " s");
    }
    if (reading && !was_ping_due && silent_for_ > kPingAfter) return size_t{0};
  }
}

Result<size_t> Socket::ReceiveRaw(std::span<char> destination, bool fill) {
  return Await(/*reading=*/true, [&](int flags) {
    return recv(socket_.get(), destination.data(), destination.size(),
                flags == 0 && fill ? MSG_WAITALL : flags);
  });
}

Result<size_t> Socket::ReceiveRawWithoutWaiting(std::span<char> destination) {
  const ssize_t size = recv(socket_.get(), destination.data(), destination.size(), MSG_DONTWAIT);
  if (size > 0) return static_cast<size_t>(size);
  if (WouldBlock(size)) return size_t{0};
  return Dropped();
}

Status Socket::SendRaw(std::span<char> bytes) {
  iovec piece = {bytes.data(), bytes.size()};
  return SendRaw(std::span(&piece, 1));
}

Status Socket::SendRaw(std::span<iovec> pieces) {
  // The kernel takes a ping even for a dead peer, so sending does not end the peer's silence.
  const absl::Duration silent_before = silent_for_;
  for (size_t sent = 0;;) {
    for (; !pieces.empty() && sent >= pieces[0].iov_len; pieces = pieces.subspan(1)) {
      sent -= pieces[0].iov_len;
    }
    if (pieces.empty()) break;
    pieces[0] = {static_cast<char*>(pieces[0].iov_base) + sent, pieces[0].iov_len - sent};
    const msghdr message = {.msg_iov = pieces.data(),
                            .msg_iovlen = std::min<size_t>(pieces.size(), IOV_MAX)};
    const auto transmit = [&](int flags) {
      return sendmsg(socket_.get(), &message, flags | MSG_NOSIGNAL);
    };
    KS_ASSIGN_OR_RETURN(sent, Await(/*reading=*/false, transmit));
  }
  silent_for_ = silent_before;
  return {};
}

}  // namespace kernelserve::client::internal
