// Accepts connections in gRPC's place. gRPC 1.51 cannot limit their number, does not say who made
// them, and stops listening for good when the process runs out of descriptors.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "kernels/core/file_descriptor.h"
#include "kernelserve/status.h"
#include "server/engine/common/limits.h"

namespace kernelserve::rpc {

class Listener {
 public:
  struct Receiver {
    // Gets a non-blocking socket, which is its to close.
    std::function<void(int listener, int connection)> take;
    // A connection was closed at once. Called at most once a second.
    std::function<void()> on_full;
  };

  // Listens on every address of HOST:PORT. A wildcard stands for both IPv4 and IPv6.
  static Result<std::unique_ptr<Listener>> Bind(const std::string& address);

  // Takes a Unix socket that already listens.
  static std::unique_ptr<Listener> Adopt(FileDescriptor socket);

  int port() const { return port_; }
  // Connections beyond `limit` are closed as they come. One whose host has not answered for
  // `silent_seconds`, and for at least a minute, is dropped.
  void Start(size_t limit, double silent_seconds, Receiver receiver);
  // Stops accepting. Afterwards, and only then, one may ask whether a reply is still on its way:
  // closing a TCP connection while its peer writes throws away what the kernel has yet to send.
  void Stop() { thread_ = {}; }
  bool HasUnsentReplies() const;

 private:
  void Serve(const std::stop_token& stop);
  void AcceptFrom(int listener);
  bool HasRoom();

  std::vector<FileDescriptor> sockets_;
  int port_ = 0;
  size_t limit_ = 0;
  int silent_ms_ = 0;
  Receiver receiver_;
  // Nothing says when a connection closes, but its descriptor then names another inode, or none.
  absl::flat_hash_map<int, ino_t> handed_over_;
  engine::Clock::time_point next_count_;
  engine::Clock::time_point next_warning_;
  std::jthread thread_;
};

}  // namespace kernelserve::rpc
