// Opens sockets to one server, set up as a Socket needs them.
#pragma once

#include <sys/socket.h>

#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "client/cpp/src/call.h"
#include "kernels/core/file_descriptor.h"

namespace kernelserve::client::internal {

// Thread-safe.
class Dialer {
 public:
  // `address` is HOST:PORT or unix:PATH.
  explicit Dialer(std::string address) : address_(std::move(address)) {}

  // RESOURCE_EXHAUSTED when this process has no descriptor left, and otherwise UNAVAILABLE.
  Result<FileDescriptor> Connect(Deadline deadline);

 private:
  struct Peer {
    sockaddr_storage address;
    socklen_t size;
  };

  const std::string address_;
  std::mutex mutex_;
  // The last that answered. A look-up takes no deadline, so it is repeated only when this fails.
  std::optional<Peer> known_;
};

}  // namespace kernelserve::client::internal
