// A client's links and channels to one server, and its session there.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "client/cpp/src/channel.h"
#include "client/cpp/src/http2/pool.h"

namespace google::protobuf {
class MessageLite;
}  // namespace google::protobuf

namespace kernelserve::wire {
struct BorrowedBytes;
class Payload;
}  // namespace kernelserve::wire

namespace kernelserve::client::internal {

// What all the gRPC calls behind one of the user's calls have in common.
struct CallContext {
  absl::Time deadline = kNoDeadline;
  std::string traceparent = {};
};

// What a handle names.
enum class Stored : uint8_t { kTensor, kProgram };

// Unguessable, and unique among the clients that may share a session.
std::string RandomName();

// Thread-safe. Resident tensors, regions and streams share it, so it may outlive its Client.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Message = google::protobuf::MessageLite;
  // Each of the user's tensors and regions has one. See has_user_data().
  using Anchor = std::shared_ptr<const void>;

  Connection(Endpoint endpoint, ClientOptions options, const Credentials& credentials);

  // Asks for the server's limits and opens the session, unless that is done.
  Status Establish(absl::Time deadline = kNoDeadline);
  // Starts the thread that keeps the session's hold open, and with `check_health` also keeps
  // serving() up to date.
  void StartMaintenance(bool check_health);
  // Ends the client's own session, and with it its tensors.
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

  Anchor NewAnchor() const;
  // Whether the user has tensors or regions here that are not known to be lost. A server that is
  // merely slow or silent still has them.
  bool has_user_data() const;

  // For a call in the session.
  CallHeaders Headers(const char* path, const CallContext& context) const;
  // Makes a call on a link, with `exchange` sending and receiving its messages, and makes it again
  // if the link shows that it never ran. Returns nothing when a channel must carry the call.
  std::optional<Status> CallOnLink(const CallHeaders& headers, const Timeouts& timeouts,
                                   absl::FunctionRef<Status(Http2Connection&)> exchange);
  // Channel 0 is for requests. Channels 1 to options().connections are for chunks, which would
  // delay the requests of other threads.
  CallTarget Target(const char* path, const CallContext& context, int channel = 0);

  // A call in the session. Returns the reply's payloads.
  Result<std::vector<wire::Payload>> Exchange(const char* path, const Message& request,
                                              Message& reply, const CallContext& context,
                                              std::span<const wire::BorrowedBytes> payloads);
  // The same, for messages that have none.
  Status Call(const char* path, const Message& request, Message& reply, const CallContext& context);
  // A call that needs no session, and so works when the session is gone.
  Status Query(const char* path, const Message& request, Message& reply,
               const CallContext& context);

  Status CheckHealth(const CallContext& context);
  // Asks the server once for each operator.
  Result<bool> ChangesInPlace(const std::string& op, const std::string& input,
                              const CallContext& context);

  // Every failed call passes through here. Says which server a network error is about, and
  // replaces a session that the server has lost, or a token that it refuses.
  Status HandleError(const Status& status);
  // For a first call that has used up `connect_timeout`.
  Status NoAnswer();

  // If the server cannot be reached, these two are tried again in the background.
  Status Release(const std::string& handle, Stored kind = Stored::kTensor);
  // Waits until the requests that were admitted have finished with the region.
  Status Unregister(const std::string& region);
  // A request whose reply is missed may leave tensors whose handles nobody learns. So it carries a
  // key from here, and its failure is passed on with that key, for their release in the background.
  std::string NewReleaseKey();
  void ReleaseIfOrphaned(const Status& failure, const std::string& release_key);
  // A session that the client joined outlives it, so Close releases this if nobody has.
  void ReleaseOnClose(const std::string& handle, Stored kind);

 private:
  struct Unreleased {
    std::vector<std::string> handles = {};
    std::vector<std::string> keys = {};
    std::vector<std::string> programs = {};

    bool empty() const { return handles.empty() && keys.empty() && programs.empty(); }
    void Add(const std::string& handle, Stored kind) {
      (kind == Stored::kProgram ? programs : handles).push_back(handle);
    }
  };

  bool closed() const;
  std::shared_ptr<Channel> ChannelAt(int index);
  // One unary call, without HandleError.
  Result<std::vector<wire::Payload>> Send(const CallHeaders& headers, const Message& request,
                                          Message& reply,
                                          std::span<const wire::BorrowedBytes> payloads = {});
  // Notes whether the error shows that the server has stopped, or is stopping.
  void NoteIfStopping(const Status& status);
  // The part of HandleError that does not concern the session.
  Status HandleServerError(const Status& status);
  Result<bool> IsServing(const CallContext& context);

  Status ReadLimits(const CallContext& context);
  Status OpenSession(const CallContext& context) ABSL_EXCLUSIVE_LOCKS_REQUIRED(session_mutex_);
  // Opens the HoldSession stream unless it is open, and says whether it now is.
  bool HoldSession(absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(session_mutex_);
  void RenewSessionIfLost();
  void ReloadToken();
  Status ReleaseNow(const Unreleased& due);
  Status UnregisterNow(const std::vector<std::string>& regions, const CallContext& context);
  // False once the connection is closed.
  bool AwaitNextRound();
  void Maintain(bool check_health);

  const Endpoint endpoint_;
  ClientOptions options_;
  const std::optional<TlsFiles> tls_;
  const std::string token_file_;
  const bool uses_links_;
  const std::string release_key_prefix_ = RandomName();
  Http2Pool link_pool_;

  std::atomic<int64_t> inline_bytes_ = 1;
  std::atomic<uint64_t> session_number_ = 0;
  std::atomic<uint64_t> renewals_ = 0;
  std::atomic<uint64_t> release_keys_ = 0;
  std::atomic<bool> established_ = false;
  std::atomic<bool> serving_ = false;
  std::atomic<bool> stopping_ = false;

  // Held across the calls that open, hold and replace the session.
  absl::Mutex session_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::unique_ptr<StreamCall> hold_ ABSL_GUARDED_BY(session_mutex_);

  mutable absl::Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::shared_ptr<Channel>> channels_ ABSL_GUARDED_BY(mutex_);  // Null until used.
  std::string session_ ABSL_GUARDED_BY(mutex_);
  std::string authorization_ ABSL_GUARDED_BY(mutex_);
  Anchor anchor_ ABSL_GUARDED_BY(mutex_) = std::make_shared<char>();  // One for each session.
  absl::Duration maintenance_period_ ABSL_GUARDED_BY(mutex_);
  // By operator.
  absl::flat_hash_map<std::string, std::vector<std::string>> in_place_inputs_
      ABSL_GUARDED_BY(mutex_);
  Unreleased unreleased_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> unreleased_regions_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, Stored> release_on_close_ ABSL_GUARDED_BY(mutex_);

  std::thread maintainer_;
};

}  // namespace kernelserve::client::internal
