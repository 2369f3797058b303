// Blocking gRPC calls on raw bytes, built on completion queues.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "client/cpp/src/credentials.h"
#include "client/cpp/src/endpoint.h"
#include "kernelserve/client/options.h"
#include "kernelserve/status.h"

namespace grpc {
class ByteBuffer;
}  // namespace grpc

namespace kernelserve::client::internal {

using Deadline = std::chrono::system_clock::time_point;

// Deadline::max() when there is no timeout.
Deadline DeadlineAfter(std::optional<Seconds> timeout);

class Channel;

// Connects at the first call, on a connection of its own.
std::shared_ptr<Channel> NewChannel(const Endpoint& endpoint,
                                    const std::optional<TlsFiles>& tls = std::nullopt);
// Its last attempt to connect failed.
bool IsBroken(Channel& channel);

// What a call says before its messages.
struct CallHead {
  const char* path = nullptr;
  std::string session;  // Empty names none.
  Deadline deadline = Deadline::max();
  std::string token = {};
  std::string traceparent = {};

  void VisitMetadata(const std::function<void(const char*, const std::string&)>& visit) const;
};

struct CallTarget {
  std::shared_ptr<Channel> channel;
  CallHead head;
};

// The ways in which a call ends without the server's answer.
Status DeadlinePassed();
Status Stalled(Seconds stall_timeout);
// The server cut it off, which after `deadline` is for that reason.
Status Dropped(Deadline deadline = Deadline::max());

// Polls for the reply for `spin` before it sleeps.
Result<grpc::ByteBuffer> UnaryCall(const CallTarget& target, const grpc::ByteBuffer& request,
                                   Seconds spin);

// A streaming call of any kind. One thread may write while another reads.
class StreamCall {
 public:
  // The call is cancelled when one read or write takes longer than `stall_timeout`.
  StreamCall(const CallTarget& target, std::optional<Seconds> stall_timeout);
  StreamCall(const StreamCall&) = delete;
  StreamCall& operator=(const StreamCall&) = delete;
  // Cancels the call unless it has finished.
  ~StreamCall();

  // Each returns false once the call has ended; Finish says why.
  bool Write(const grpc::ByteBuffer& message);
  bool WritesDone();
  bool Read(grpc::ByteBuffer& message);

  // Call it once, after the last read.
  Status Finish();
  // From any thread.
  void Cancel();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kernelserve::client::internal
