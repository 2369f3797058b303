// A client's links and channels to one server, and its session there.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "client/cpp/src/call.h"
#include "client/cpp/src/endpoint.h"
#include "client/cpp/src/link/pool.h"
#include "kernelserve/client/options.h"

namespace google::protobuf {
class MessageLite;
}  // namespace google::protobuf

namespace kernelserve::wire {
struct BorrowedBytes;
class Payload;
}  // namespace kernelserve::wire

namespace kernelserve::client::internal {

// What all the gRPC calls behind one of the user's calls have in common.
struct Scope {
  Deadline deadline = Deadline::max();
  std::string traceparent = {};
};

// Thread-safe. Resident tensors, regions and streams share it, so it may outlive its Client.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Message = google::protobuf::MessageLite;

  Connection(Endpoint endpoint, ClientOptions options, const Credentials& credentials);

  // Greets the server and opens the session, unless that is done.
  Status Establish(Deadline deadline = Deadline::max());
  // Starts the thread that keeps the session alive and, with `watch`, keeps serving() up to date.
  void StartKeeper(bool watch);
  // Must follow StartKeeper. Ends the client's own session, and with it its tensors.
  void Close();

  const std::string& address() const { return endpoint_.address; }
  // With `connections` filled in.
  const ClientOptions& options() const { return options_; }
  // Within the server's limit.
  int64_t inline_bytes() const { return inline_bytes_; }
  std::string session() const;
  // Rises when the client's own session is replaced.
  uint64_t session_number() const { return session_number_; }
  // Rises whenever something that failed calls is replaced: the session, the token or weights.
  uint64_t renewals() const { return renewals_; }
  void NoteRenewal() { ++renewals_; }
  // False from a call that finds the server unavailable until a health check passes.
  bool serving() const { return serving_; }
  bool closed() const { return closed_; }

  // Starts a call in the session. Null when a channel must carry it.
  Result<LinkPool::Loan> StartOnLink(const char* path, const Scope& scope,
                                     const Patience& patience);
  // Lane 0 is for requests. Lanes 1 to options().connections are for chunks, which would delay
  // the requests of other threads.
  CallTarget Target(const char* path, const Scope& scope, int lane = 0);

  // A call in the session. Returns the reply's payloads.
  Result<std::vector<wire::Payload>> Exchange(const char* path, const Message& request,
                                              Message& reply, const Scope& scope,
                                              std::span<const wire::BorrowedBytes> payloads);
  // The same, for messages that have none.
  Status Call(const char* path, const Message& request, Message& reply, const Scope& scope);
  // A call that needs no session, and so works when the session is gone.
  Status Query(const char* path, const Message& request, Message& reply, const Scope& scope);

  Status CheckHealth(const Scope& scope);
  // Asks the server once for each operator.
  Result<bool> ChangesInPlace(const std::string& op, const std::string& input, const Scope& scope);

  // Every failed call passes through here. Says which server a network error is about, and
  // replaces a session that the server has lost, or a token that it refuses.
  Status Diagnose(const Status& status);
  // For a first call that has used up `connect_timeout`.
  Status NoAnswer();

  // If the server cannot be reached, this is tried again in the background.
  Status Release(const std::string& handle);
  Status Unregister(const std::string& region);

 private:
  CallHead Head(const char* path, const Scope& scope) const;
  std::shared_ptr<Channel> ChannelOf(int lane);
  // The one call, with nothing made of its failure.
  Result<std::vector<wire::Payload>> Send(const CallHead& head, const Message& request,
                                          Message& reply,
                                          std::span<const wire::BorrowedBytes> payloads = {});
  Result<grpc::ByteBuffer> Carry(const CallHead& head, const grpc::ByteBuffer& request);

  Status Greet(const Scope& scope);
  Status OpenSession(const Scope& scope);
  void RenewSessionIfLost();
  void ReloadToken();
  Status ReleaseNow(const std::vector<std::string>& handles);
  void Keep(bool watch);

  const Endpoint endpoint_;
  ClientOptions options_;
  const std::optional<TlsFiles> tls_;
  const std::string token_file_;

  // Whether a link reaches the server and can read its statuses. A proxy may prevent either.
  enum class Links : uint8_t { kUntried, kWork, kFail };
  std::atomic<Links> links_ = Links::kUntried;
  LinkPool link_pool_;

  std::atomic<int64_t> inline_bytes_ = 1;
  std::atomic<uint64_t> session_number_ = 0;
  std::atomic<uint64_t> renewals_ = 0;
  std::atomic<bool> established_ = false;
  std::atomic<bool> serving_ = false;
  std::atomic<bool> closed_ = false;  // Set under both mutexes.

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Channel>> channels_;  // By lane; null until used.
  std::string session_;
  std::string token_;
  std::map<std::string, std::vector<std::string>> changed_inputs_;  // By operator.
  Seconds keep_alive_period_{10};
  std::vector<std::string> unreleased_;
  std::condition_variable closing_;

  std::mutex renewal_mutex_;  // Taken before mutex_.
  std::thread keeper_;
};

}  // namespace kernelserve::client::internal
