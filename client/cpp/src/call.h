// Blocking gRPC calls on raw bytes, built on completion queues.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "client/cpp/src/credentials.h"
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

// `address` is HOST:PORT or unix:PATH. Connects at the first call, on a connection of its own.
// If the address is a record of a DNS name, `name` is that NAME:PORT, for the certificate's check.
std::shared_ptr<Channel> NewChannel(const std::string& address,
                                    const std::optional<TlsFiles>& tls = std::nullopt,
                                    const std::string& name = {});
// Its last attempt to connect failed.
bool IsBroken(Channel& channel);

struct CallTarget {
  std::shared_ptr<Channel> channel;
  const char* path = nullptr;
  std::string session;  // Empty names none.
  Deadline deadline = Deadline::max();
  std::string token = {};
  std::string traceparent = {};
  Seconds spin{0};  // For unary calls.
};

Result<grpc::ByteBuffer> UnaryCall(const CallTarget& target, const grpc::ByteBuffer& request);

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
