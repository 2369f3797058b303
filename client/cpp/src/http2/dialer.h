// Opens sockets to one server, set up as a Socket needs them.
#pragma once

#include <absl/synchronization/mutex.h>
#include <sys/socket.h>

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
  // Each of a host's addresses has `timeout` to take the connection.
  Dialer(std::string address, absl::Duration timeout)
      : address_(std::move(address)), timeout_(timeout) {}

  // RESOURCE_EXHAUSTED when this process has no descriptor left, and UNAVAILABLE when the server
  // cannot be reached. Only a refusal, which shows that nothing listens, has the reason NOT_RUN.
  Result<FileDescriptor> Connect(absl::Time deadline);

 private:
  struct Peer {
    sockaddr_storage address;
    socklen_t size;
  };

  Result<FileDescriptor> ConnectPeer(const void* address, socklen_t size,
                                     absl::Time deadline) const;

  const std::string address_;
  const absl::Duration timeout_;
  absl::Mutex mutex_;
  // The last that answered. A look-up takes no deadline, so it is repeated only when this fails.
  std::optional<Peer> known_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelserve::client::internal
