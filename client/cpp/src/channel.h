// Blocking calls on raw bytes through the gRPC library, built on completion queues. Channels carry
// what links do not: HTTP proxies, and streams that stay open.
#pragma once

#include <memory>
#include <optional>

#include "client/cpp/src/call.h"
#include "client/cpp/src/credentials.h"
#include "client/cpp/src/endpoint.h"

namespace grpc {
class ByteBuffer;
}  // namespace grpc

namespace kernelserve::client::internal {

class Channel;

// Connects at the first call, on a connection of its own.
std::shared_ptr<Channel> NewChannel(const Endpoint& endpoint,
                                    const std::optional<TlsFiles>& tls = std::nullopt);
// Whether its last attempt to connect failed.
bool IsBroken(Channel& channel);

struct CallTarget {
  std::shared_ptr<Channel> channel;
  CallHeaders headers;
};

// Polls for the reply for `spin` before it sleeps.
Result<grpc::ByteBuffer> UnaryCall(const CallTarget& target, const grpc::ByteBuffer& request,
                                   absl::Duration spin = absl::ZeroDuration());

// A streaming call of any kind. One thread may write while another reads.
class StreamCall {
 public:
  // The call is cancelled when one read or write takes longer than `stall_timeout`.
  explicit StreamCall(const CallTarget& target,
                      absl::Duration stall_timeout = absl::InfiniteDuration());
  StreamCall(const StreamCall&) = delete;
  StreamCall& operator=(const StreamCall&) = delete;
  // Cancels the call unless it has finished.
  ~StreamCall();

  // Each returns false once the call has ended; Finish says why.
  bool Write(const grpc::ByteBuffer& message);
  bool WritesDone();
  bool Read(grpc::ByteBuffer& message);
  // Drops the messages that have arrived, and never waits. A thread that waited here would do
  // gRPC's polling for the whole process, and cost every other call a wake-up. After the first
  // use, the call can only be drained again or destroyed.
  bool Drain();

  // Call it once, after the last read.
  Status Finish();
  // From any thread.
  void Cancel();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kernelserve::client::internal
