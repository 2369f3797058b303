// A buffered socket whose waits end when the caller's patience does, or the peer falls silent.
#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>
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
  std::optional<Seconds> stall_timeout = std::nullopt;  // For a wait in which no byte moves.
  const std::atomic<bool>* abandoned = nullptr;
};

// `address` is HOST:PORT or unix:PATH.
Result<FileDescriptor> ConnectTo(const std::string& address, Deadline deadline);

// A broken connection is UNAVAILABLE. After any error the socket is of no more use.
class Socket {
 public:
  // `ping` is written to a peer that has long been silent while a read waits.
  Socket(FileDescriptor connected, std::string ping);

  void set_patience(const Patience& patience) { patience_ = patience; }
  const Patience& patience() const { return patience_; }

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
  Status CheckSilence(Seconds silence) const;

  FileDescriptor socket_;
  std::string ping_;
  Patience patience_;
  std::array<char, 16 << 10> buffer_;
  std::span<char> unread_;  // Of the buffer.
};

}  // namespace kernelserve::client::internal
