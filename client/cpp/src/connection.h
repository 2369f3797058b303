// A client's channels and its session.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "client/cpp/src/call.h"
#include "kernelserve/client/options.h"
#include "proto/wire.h"

namespace kernelserve::client::internal {

// Thread-safe. Resident tensors and streams share it, so it may outlive its Client.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Message = google::protobuf::MessageLite;

  static Result<std::shared_ptr<Connection>> Open(const std::string& address,
                                                  const ClientOptions& options);
  Connection(std::string address, ClientOptions options);

  // Must follow a successful Open. Ends the client's own session, and with it its tensors.
  void Close();

  // With `connections` filled in, and `inline_bytes` within the server's limit.
  const ClientOptions& options() const { return options_; }
  std::string session() const;
  Deadline DeadlineFor(const CallOptions& options) const;

  // Lane 0 is for requests. Lanes 1 to options().connections are for chunks, which would delay
  // the requests of other threads.
  CallTarget Target(const char* path, Deadline deadline, int lane = 0);

  // A call in the session. Returns the reply's payloads.
  Result<std::vector<wire::Payload>> Call(const char* path, const Message& request, Message& reply,
                                          Deadline deadline,
                                          std::span<const wire::BorrowedBytes> payloads = {});
  // A call that needs no session, and so works when the session is gone.
  Status Query(const char* path, const Message& request, Message& reply, Deadline deadline);

  // Every failed call passes through here. Says which server a network error is about, and
  // replaces the client's own session if the server has lost it.
  Status Diagnose(const Status& status);

  // If the server cannot be reached, this is tried again in the background.
  Status Release(const std::string& handle);

 private:
  Status Greet();
  Status OpenSession();
  void RenewSessionIfLost();
  Status ReleaseNow(const std::vector<std::string>& handles);
  void KeepAlive();

  const std::string address_;
  ClientOptions options_;

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<grpc::Channel>> channels_;  // By lane; null until used.
  std::string session_;
  Seconds keep_alive_period_{10};
  std::vector<std::string> unreleased_;
  bool closed_ = false;
  std::condition_variable closing_;

  std::mutex renewal_mutex_;  // Taken before mutex_.
  std::thread keeper_;
};

}  // namespace kernelserve::client::internal
