#include "client/cpp/src/connection.h"

#include <google/protobuf/wrappers.pb.h>

#include <algorithm>
#include <utility>

#include "kernelserve/v1/service.pb.h"
#include "proto/wire.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {
namespace {

// For calls that the user did not ask for, which must not hold up a destructor for long.
constexpr Seconds kHousekeepingTimeout(2);
// An idle link answers no ping, and the server's first comes after 30 s. The link that keeps the
// session alive is used more often than this.
constexpr Seconds kLinkIdleTime(15);
// A server's replies are trusted further than a client's requests.
constexpr size_t kMaxReplyFieldBytes = size_t{256} << 20;

Scope Housekeeping() { return {DeadlineAfter(kHousekeepingTimeout)}; }

Result<grpc::ByteBuffer> UnaryCall(Link& link, const grpc::ByteBuffer& request, Seconds spin) {
  std::vector<grpc::Slice> slices;
  KS_RETURN_IF_ERROR(wire::FromGrpc(request.Dump(&slices)));
  std::vector<std::string_view> pieces;
  for (const grpc::Slice& slice : slices) {
    pieces.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  KS_RETURN_IF_ERROR(link.Send(pieces, /*last=*/true));
  return link.AwaitReply(spin);
}

bool IsTransient(const Status& status) {
  return status.code() == StatusCode::kUnavailable ||
         status.code() == StatusCode::kDeadlineExceeded;
}

// The Unix socket is never encrypted.
std::optional<TlsFiles> TlsFor(const Endpoint& endpoint, const Credentials& credentials) {
  const bool wanted = endpoint.tls || credentials.wants_tls();
  if (!wanted || !SocketPath(endpoint.address).empty()) return std::nullopt;
  return credentials.tls;
}

}  // namespace

Connection::Connection(Endpoint endpoint, ClientOptions options, const Credentials& credentials)
    : endpoint_(std::move(endpoint)),
      options_(std::move(options)),
      tls_(TlsFor(endpoint_, credentials)),
      token_file_(credentials.token_file),
      link_pool_(endpoint_),
      session_(options_.session.value_or("")),
      token_(credentials.token) {
  if (options_.connections == 0) {
    options_.connections =
        std::clamp(static_cast<int>(std::thread::hardware_concurrency() / 2), 2, 8);
  }
  channels_.resize(options_.connections + 1);
  // This starts gRPC, which would abort if it were first needed when descriptors have run out.
  channels_[0] = NewChannel(endpoint_, tls_);
  if (!options_.links || tls_ || MayBeProxied(endpoint_)) links_ = Links::kFail;
}

Status Connection::Establish(Deadline deadline) {
  if (established_) return {};
  const std::scoped_lock renewal(renewal_mutex_);
  if (established_) return {};
  if (closed_) return Diagnose(Unavailable("the client no longer uses it"));
  const Scope scope = {std::min(deadline, DeadlineAfter(options_.connect_timeout))};
  KS_RETURN_IF_ERROR(Greet(scope));
  if (!options_.session) KS_RETURN_IF_ERROR(OpenSession(scope));
  serving_ = true;
  established_ = true;
  return {};
}

void Connection::StartKeeper(bool watch) { keeper_ = std::thread(&Connection::Keep, this, watch); }

void Connection::Close() {
  {
    const std::scoped_lock lock(renewal_mutex_, mutex_);
    if (closed_.exchange(true)) return;
  }
  closing_.notify_all();
  if (keeper_.joinable()) keeper_.join();
  if (!options_.session && !session().empty()) {
    // If this fails, the session ends when it has been idle.
    v1::CloseSessionResponse reply;
    static_cast<void>(
        Send(Head(wire::kCloseSessionPath, Housekeeping()), v1::CloseSessionRequest(), reply));
  }
  link_pool_.CloseIdle();
}

std::string Connection::session() const {
  const std::scoped_lock lock(mutex_);
  return session_;
}

CallHead Connection::Head(const char* path, const Scope& scope) const {
  const std::scoped_lock lock(mutex_);
  return {path, session_, scope.deadline, token_, scope.traceparent};
}

std::shared_ptr<Channel> Connection::ChannelOf(int lane) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Channel>& channel = channels_[lane];
  // A broken channel fails calls without trying until its back-off ends. A new one tries at once.
  if (!channel || IsBroken(*channel)) channel = NewChannel(endpoint_, tls_);
  return channel;
}

Result<LinkPool::Loan> Connection::StartOnLink(const char* path, const Scope& scope,
                                               const Patience& patience) {
  if (links_ != Links::kWork) return LinkPool::Loan();
  return link_pool_.Start(Head(path, scope), patience);
}

CallTarget Connection::Target(const char* path, const Scope& scope, int lane) {
  return {ChannelOf(lane), Head(path, scope)};
}

Result<std::vector<wire::Payload>> Connection::Send(const CallHead& head, const Message& request,
                                                    Message& reply,
                                                    std::span<const wire::BorrowedBytes> payloads) {
  KS_ASSIGN_OR_RETURN(const grpc::ByteBuffer bytes, Carry(head, wire::Encode(request, payloads)));
  return wire::Decode(bytes, reply, kMaxReplyFieldBytes);
}

Result<grpc::ByteBuffer> Connection::Carry(const CallHead& head, const grpc::ByteBuffer& request) {
  // The greeting is harmless to repeat, so it finds out whether links work.
  const bool is_trial =
      links_ == Links::kUntried && std::string_view(head.path) == wire::kServerInfoPath;
  if (links_ == Links::kWork || is_trial) {
    KS_ASSIGN_OR_RETURN(const LinkPool::Loan link, link_pool_.Start(head, {head.deadline}));
    if (link) {
      Result<grpc::ByteBuffer> reply = UnaryCall(*link, request, options_.spin);
      if (is_trial && link->got_status()) links_ = Links::kWork;
      if (links_ == Links::kWork) return reply;
    }
  }
  Result<grpc::ByteBuffer> reply = UnaryCall({ChannelOf(0), head}, request, options_.spin);
  if (is_trial && reply.ok()) links_ = Links::kFail;
  return reply;
}

Result<std::vector<wire::Payload>> Connection::Exchange(
    const char* path, const Message& request, Message& reply, const Scope& scope,
    std::span<const wire::BorrowedBytes> payloads) {
  auto result = Send(Head(path, scope), request, reply, payloads);
  if (!result.ok()) return Diagnose(result.status());
  return result;
}

Status Connection::Call(const char* path, const Message& request, Message& reply,
                        const Scope& scope) {
  return Exchange(path, request, reply, scope, {}).status();
}

Status Connection::Query(const char* path, const Message& request, Message& reply,
                         const Scope& scope) {
  CallHead head = Head(path, scope);
  head.session.clear();
  const Status status = Send(head, request, reply).status();
  return status.code() == StatusCode::kNotFound ? status : Diagnose(status);
}

Status Connection::CheckHealth(const Scope& scope) {
  // The health check's messages are encoded like these: one string, and one enum.
  constexpr int kServing = 1;
  const google::protobuf::StringValue whole_server;
  google::protobuf::Int32Value state;
  KS_RETURN_IF_ERROR(Query(wire::kHealthCheckPath, whole_server, state, scope));
  if (state.value() != kServing) return Diagnose(Unavailable("it reports that it is not serving"));
  serving_ = true;
  return {};
}

Result<bool> Connection::ChangesInPlace(const std::string& op, const std::string& input,
                                        const Scope& scope) {
  std::unique_lock lock(mutex_);
  auto known = changed_inputs_.find(op);
  if (known == changed_inputs_.end()) {
    lock.unlock();
    v1::ListOpsRequest request;
    request.set_op(op);
    v1::ListOpsResponse reply;
    KS_RETURN_IF_ERROR(Query(wire::kListOpsPath, request, reply, scope));
    if (reply.ops_size() != 1) return InvalidArgument("unknown operator ", Quote(op));
    std::vector<std::string> changed;
    for (const v1::InputSchema& schema : reply.ops(0).inputs()) {
      if (schema.in_place()) changed.push_back(schema.name());
    }
    lock.lock();
    known = changed_inputs_.emplace(op, std::move(changed)).first;
  }
  return std::ranges::count(known->second, input) > 0;
}

Status Connection::Diagnose(const Status& status) {
  if (status.code() == StatusCode::kNotFound) RenewSessionIfLost();
  if (status.code() == StatusCode::kUnauthenticated) ReloadToken();
  if (status.code() != StatusCode::kUnavailable) return status;
  serving_ = false;
  // The idle ones may be dead too, and would each fail a call to find that out.
  link_pool_.CloseIdle();
  {
    const std::scoped_lock lock(mutex_);
    std::fill(channels_.begin() + 1, channels_.end(), nullptr);
  }
  return status.WithContext(
      StrCat("the server at ", Quote(address()), " is unavailable", tls_ ? " over TLS" : ""));
}

Status Connection::NoAnswer() {
  return Diagnose(Unavailable("no answer within ", options_.connect_timeout.count(), " s"));
}

Status Connection::Release(const std::string& handle) {
  if (closed_ && !options_.session) return {};
  return Diagnose(ReleaseNow({handle}));
}

Status Connection::Unregister(const std::string& region) {
  if (closed_ && !options_.session) return {};
  v1::UnregisterRegionsRequest request;
  request.add_names(region);
  v1::UnregisterRegionsResponse reply;
  return Call(wire::kUnregisterRegionsPath, request, reply, Housekeeping());
}

Status Connection::Greet(const Scope& scope) {
  v1::ServerInfoResponse info;
  const Status status = Query(wire::kServerInfoPath, v1::ServerInfoRequest(), info, scope);
  if (status.code() == StatusCode::kDeadlineExceeded) return NoAnswer();
  if (status.code() == StatusCode::kUnimplemented) {
    return Diagnose(Unavailable("it speaks gRPC, but does not serve ", wire::kServiceName));
  }
  KS_RETURN_IF_ERROR(status);
  // The other half is room for the steps. A limit of 0 would let the server choose.
  const auto limit = static_cast<int64_t>(info.limits().message_bytes() / 2);
  inline_bytes_ = std::max<int64_t>(1, std::min(options_.inline_bytes, limit));
  return {};
}

Status Connection::OpenSession(const Scope& scope) {
  v1::OpenSessionRequest request;
  request.set_idle_seconds(options_.session_idle.count());
  v1::OpenSessionResponse reply;
  KS_RETURN_IF_ERROR(Query(wire::kOpenSessionPath, request, reply, scope));
  const std::scoped_lock lock(mutex_);
  session_ = reply.session();
  keep_alive_period_ = std::clamp(Seconds(reply.idle_seconds() / 4), Seconds(0.01), Seconds(10));
  // After a restart none of these holds.
  unreleased_.clear();
  changed_inputs_.clear();
  std::fill(channels_.begin() + 1, channels_.end(), nullptr);
  ++session_number_;
  if (established_) NoteRenewal();
  return {};
}

void Connection::RenewSessionIfLost() {
  if (options_.session) return;
  const std::scoped_lock renewal(renewal_mutex_);
  if (closed_ || ReleaseNow({}).code() != StatusCode::kNotFound) return;
  // If this fails, the next call that finds the session gone tries again.
  static_cast<void>(OpenSession({DeadlineAfter(options_.connect_timeout)}));
}

void Connection::ReloadToken() {
  if (token_file_.empty()) return;
  const Result<std::string> token = ReadTokenFile(token_file_);
  const std::scoped_lock lock(mutex_);
  if (token.ok() && std::exchange(token_, *token) != *token) NoteRenewal();
}

Status Connection::ReleaseNow(const std::vector<std::string>& handles) {
  v1::ReleaseTensorsRequest request;
  for (const std::string& handle : handles) request.add_handles(handle);
  v1::ReleaseTensorsResponse reply;
  Status status = Send(Head(wire::kReleaseTensorsPath, Housekeeping()), request, reply).status();
  if (status.code() == StatusCode::kUnavailable) serving_ = false;
  if (IsTransient(status) || status.code() == StatusCode::kUnauthenticated) {
    const std::scoped_lock lock(mutex_);
    unreleased_.insert(unreleased_.end(), handles.begin(), handles.end());
  }
  return status;
}

void Connection::Keep(bool watch) {
  std::unique_lock lock(mutex_);
  const auto period = [&] {
    return watch ? std::min(keep_alive_period_, options_.refresh_period) : keep_alive_period_;
  };
  while (!closing_.wait_for(lock, period(), [this] { return closed(); })) {
    const std::vector<std::string> handles = std::exchange(unreleased_, {});
    lock.unlock();
    link_pool_.CloseIdle(kLinkIdleTime);
    if (Establish().ok()) {
      if ((watch || !serving_) && !CheckHealth(Housekeeping()).ok()) serving_ = false;
      // Releasing nothing is the cheapest call that names the session.
      if (!options_.session || !handles.empty()) static_cast<void>(Diagnose(ReleaseNow(handles)));
    }
    lock.lock();
  }
}

}  // namespace kernelserve::client::internal
