// A buffered socket whose waits end when the caller's patience does, or the peer falls silent.
#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "client/cpp/src/call.h"
#include "kernels/core/file_descriptor.h"

namespace kernelserve::client::internal {

struct Patience {
  Deadline deadline = Deadline::max();
  std::optional<Seconds> stall_timeout = std::nullopt;  // Since the last NoteProgress.
  const std::atomic<bool>* abandoned = nullptr;
};

// False if `end` comes first.
bool AwaitReady(const FileDescriptor& socket, bool reading, Deadline end);

// A broken connection is UNAVAILABLE. After any error the socket is of no more use.
class Socket {
 public:
  // The socket's own timeouts must end each wait after this long. That spares a poll before each
  // read, and lets one read take a whole chunk.
  static constexpr std::chrono::microseconds kTick{100'000};

  // `ping` is written to a peer that has long been silent while a read waits.
  Socket(FileDescriptor connected, std::string ping);

  void set_patience(const Patience& patience) {
    patience_ = patience;
    NoteProgress();
  }
  const Patience& patience() const { return patience_; }

  // Not every byte is progress: a server that is stuck may still answer pings.
  void NoteProgress() { progress_ = std::chrono::steady_clock::now(); }

  // Whether a read would find bytes, or an error, at once.
  bool HasInput();
  Status Read(std::span<char> destination);
  // Uses `pieces` up.
  Status Write(std::span<iovec> pieces);
  Status Write(std::string_view bytes);

 private:
  // Repeats `transfer`, which gets flags for the system call, until it has moved some bytes.
  template <typename Transfer>
  Result<size_t> Await(bool reading, const Transfer& transfer);

  FileDescriptor socket_;
  std::string ping_;
  Patience patience_;
  std::chrono::steady_clock::time_point progress_;
  std::array<char, 16 << 10> buffer_;
  std::span<char> unread_;  // Of the buffer.
};

}  // namespace kernelserve::client::internal
