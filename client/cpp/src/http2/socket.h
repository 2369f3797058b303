// A blocking socket whose waits end at a deadline, after a stall, or when the peer falls silent.
#pragma once

#include <absl/functional/function_ref.h>
#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "client/cpp/src/call.h"
#include "client/cpp/src/http2/tls.h"
#include "kernels/core/file_descriptor.h"

namespace kernelserve::client::internal {

struct Timeouts {
  absl::Time deadline = kNoDeadline;
  absl::Duration stall = absl::InfiniteDuration();  // Of waiting since the last NoteProgress.
  const std::atomic<bool>* cancelled = nullptr;     // Another thread may set it.
};

// False if `end` comes first.
bool AwaitReady(const FileDescriptor& socket, bool reading, absl::Time end);

// A broken connection is UNAVAILABLE.
class Socket {
 public:
  // The socket's own timeouts must end each wait after this long. That spares a poll before each
  // read, and lets one read take a whole chunk.
  static constexpr absl::Duration kTick = absl::Milliseconds(100);

  // Without `tls`, it is plain.
  Socket(FileDescriptor connected, std::unique_ptr<TlsSession> tls)
      : socket_(std::move(connected)), tls_(std::move(tls)) {}

  // Comes before any other transfer.
  Status Handshake();
  bool tls_has_failed() const { return tls_ && tls_->has_failed(); }

  void set_timeouts(const Timeouts& timeouts) {
    timeouts_ = timeouts;
    NoteProgress();
  }
  const Timeouts& timeouts() const { return timeouts_; }

  // Not every byte is progress: a server that is stuck may still answer pings.
  void NoteProgress() { stalled_for_ = absl::ZeroDuration(); }

  // Waits for some bytes, or with `fill` may wait for as many as arrive within a tick. Returns 0
  // once when the peer has been silent for so long that it should be pinged.
  Result<size_t> Receive(std::span<char> destination, bool fill);
  // Returns 0 when nothing has arrived.
  Result<size_t> ReceiveWithoutWaiting(std::span<char> destination);
  // Uses `pieces` up.
  Status Send(std::span<iovec> pieces);

 private:
  // The same three, below any TLS.
  Result<size_t> ReceiveRaw(std::span<char> destination, bool fill);
  Result<size_t> ReceiveRawWithoutWaiting(std::span<char> destination);
  Status SendRaw(std::span<iovec> pieces);
  Status SendRaw(std::span<char> bytes);
  // Repeats `transfer`, which gets flags for the system call, until it has moved some bytes.
  Result<size_t> Await(bool reading, absl::FunctionRef<ssize_t(int)> transfer);

  FileDescriptor socket_;
  std::unique_ptr<TlsSession> tls_;
  Timeouts timeouts_;
  absl::Duration stalled_for_;
  absl::Duration silent_for_;
};

}  // namespace kernelserve::client::internal
