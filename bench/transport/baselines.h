// What the transport is measured against: plain TCP and plain gRPC, to a process that only
// receives and answers.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "bench/transport/bench.h"
#include "kernels/core/file_descriptor.h"

namespace kernelserve::bench {

// The other end, with `options.clients` gRPC threads. Prints its TCP port and its gRPC address,
// and serves until it is killed.
Status Peer(const Options& options);

// Connections to the peer, which sends from and receives into one small buffer for each.
Result<std::vector<FileDescriptor>> ConnectTcp(int port, int connections);
// A share of the bytes moves on each connection, and has arrived when this returns.
Status MoveOverTcp(std::span<const FileDescriptor> sockets, std::span<std::byte> bytes,
                   bool upload);

// Unary calls on one channel with gRPC's default settings, and one completion queue.
class PlainGrpc {
 public:
  explicit PlainGrpc(const std::string& address);
  PlainGrpc(const PlainGrpc&) = delete;
  PlainGrpc& operator=(const PlainGrpc&) = delete;
  ~PlainGrpc();

  // To the peer. With `spin`, the caller polls the queue and never sleeps.
  Status Echo(size_t bytes, bool spin = false);
  // To and from the peer, in the `bytes` field of one protobuf message.
  Status UploadField(std::span<const std::byte> bytes);
  Status DownloadField(std::span<std::byte> bytes);
  // To any server: bytes that need not be a message.
  Status Send(const std::string& path, const std::string& bytes);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kernelserve::bench
