#include "client/cpp/src/connection.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <google/protobuf/wrappers.pb.h>

#include <algorithm>
#include <random>
#include <utility>

#include "kernelserve/v1/program.pb.h"
#include "kernelserve/v1/service.pb.h"
#include "proto/wire.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {
namespace {

// For calls that the user did not ask for, which must not hold up a destructor for long.
constexpr absl::Duration kHousekeepingTimeout = absl::Seconds(2);
// An idle link takes one of the server's connections, and answers no proxy's pings.
constexpr absl::Duration kLinkIdleTime = absl::Seconds(15);
// A peer that also refuses the call on this many new connections is taken to be unavailable.
constexpr int kMaxResends = 3;
// A server's replies are trusted further than a client's requests.
constexpr size_t kMaxReplyFieldBytes = size_t{256} << 20;

CallContext Housekeeping() { return {absl::Now() + kHousekeepingTimeout}; }

Status UnaryCall(Http2Connection& link, const grpc::ByteBuffer& request, absl::Duration spin,
                 grpc::ByteBuffer& reply) {
  std::vector<grpc::Slice> slices;
  KS_RETURN_IF_ERROR(wire::FromGrpc(request.Dump(&slices)));
  absl::InlinedVector<std::string_view, 8> pieces;
  for (const grpc::Slice& slice : slices) {
    pieces.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  KS_RETURN_IF_ERROR(link.Send(pieces, /*last=*/true));
  Result<grpc::ByteBuffer> received = link.AwaitReply(spin);
  if (received.ok()) reply.Swap(&*received);
  return received.status();
}

bool IsWorthRepeating(const Status& status) {
  return status.code() == StatusCode::kUnavailable ||
         status.code() == StatusCode::kDeadlineExceeded ||
         status.code() == StatusCode::kUnauthenticated;
}

std::string Bearer(const std::string& token) { return token.empty() ? "" : "Bearer " + token; }

}  // namespace

std::string RandomName() {
  std::random_device random;
  return absl::StrFormat("%08x%08x%08x", random(), random(), random());
}

Connection::Connection(Endpoint endpoint, ClientOptions options, const Credentials& credentials)
    : endpoint_(std::move(endpoint)),
      options_(std::move(options)),
      tls_(credentials.UsesTls(endpoint_) ? std::optional(credentials.tls) : std::nullopt),
      token_file_(credentials.token_file),
      uses_links_(options_.links && (!tls_ || credentials.tls_context) && !MayBeProxied(endpoint_)),
      link_pool_(endpoint_, tls_ ? credentials.tls_context : nullptr,
                 ToDuration(options_.connect_timeout)),
      session_(options_.session.value_or("")),
      authorization_(Bearer(credentials.token)),
      maintenance_period_(ToDuration(options_.refresh_period)) {
  if (options_.connections == 0) {
    options_.connections =
        std::clamp(static_cast<int>(std::thread::hardware_concurrency() / 2), 2, 8);
  }
  channels_.resize(options_.connections + 1);
  // This starts gRPC, which would abort if it were first needed when descriptors have run out.
  channels_[0] = NewChannel(endpoint_, tls_);
}

Status Connection::Establish(absl::Time deadline) {
  if (established_) return {};
  const absl::MutexLock lock(&session_mutex_);
  if (established_) return {};
  if (closed()) return HandleServerError(Unavailable("the client no longer uses it"));
  const CallContext context = {std::min(deadline, DeadlineAfter(options_.connect_timeout))};
  KS_RETURN_IF_ERROR(ReadLimits(context));
  if (!options_.session) KS_RETURN_IF_ERROR(OpenSession(context));
  stopping_ = false;
  serving_ = true;
  established_ = true;
  return {};
}

void Connection::StartMaintenance(bool check_health) {
  maintainer_ = std::thread([this, check_health] {
    while (AwaitNextRound()) Maintain(check_health);
  });
}

void Connection::Close() {
  Unreleased left_behind;
  {
    const absl::MutexLock session_lock(&session_mutex_);
    const absl::MutexLock lock(&mutex_);
    if (std::exchange(closed_, true)) return;
    left_behind = std::exchange(unreleased_, {});
    for (const auto& [handle, kind] : release_on_close_) left_behind.Add(handle, kind);
  }
  if (maintainer_.joinable()) maintainer_.join();
  // If these fail, the tensors expire with the session or by their own idle time.
  if (options_.session) {
    if (!left_behind.empty()) static_cast<void>(ReleaseNow(left_behind));
  } else if (!session().empty()) {
    v1::CloseSessionResponse reply;
    static_cast<void>(
        Send(Headers(wire::kCloseSessionPath, Housekeeping()), v1::CloseSessionRequest(), reply));
  }
  // A tensor that outlives the client must not keep its sockets open.
  link_pool_.CloseIdle();
  const absl::MutexLock session_lock(&session_mutex_);
  hold_.reset();
  const absl::MutexLock lock(&mutex_);
  std::ranges::fill(channels_, nullptr);
}

bool Connection::closed() const {
  const absl::MutexLock lock(&mutex_);
  return closed_;
}

std::string Connection::session() const {
  const absl::MutexLock lock(&mutex_);
  return session_;
}

Connection::Anchor Connection::NewAnchor() const {
  const absl::MutexLock lock(&mutex_);
  return anchor_;
}

bool Connection::has_user_data() const {
  const absl::MutexLock lock(&mutex_);
  return anchor_.use_count() > 1 && !stopping_ && !closed_;
}

CallHeaders Connection::Headers(const char* path, const CallContext& context) const {
  const absl::MutexLock lock(&mutex_);
  return {path, session_, context.deadline, authorization_, context.traceparent};
}

std::shared_ptr<Channel> Connection::ChannelAt(int index) {
  const absl::MutexLock lock(&mutex_);
  std::shared_ptr<Channel>& channel = channels_[index];
  // A broken channel fails calls without trying until its back-off ends. A new one tries at once.
  if (!channel || IsBroken(*channel)) channel = NewChannel(endpoint_, tls_);
  return channel;
}

std::optional<Status> Connection::CallOnLink(const CallHeaders& headers, const Timeouts& timeouts,
                                             absl::FunctionRef<Status(Http2Connection&)> exchange) {
  if (!uses_links_) return std::nullopt;
  for (int resends = 0;; ++resends) {
    const Result<Http2Pool::Lease> lease = link_pool_.Acquire(timeouts);
    if (!lease.ok()) {
      NoteIfStopping(lease.status());
      return MarkNotRun(lease.status());
    }
    if (!*lease) return std::nullopt;
    Http2Connection& link = **lease;
    link.Start(headers, timeouts);
    Status status = exchange(link);
    if (status.ok()) return status;
    NoteIfStopping(status);
    if (!link.never_ran()) return status;
    if (status.code() != StatusCode::kUnavailable || resends == kMaxResends) {
      return MarkNotRun(status);
    }
    // A proxy that retires one connection may be retiring the others too.
    link_pool_.CloseIdle();
  }
}

CallTarget Connection::Target(const char* path, const CallContext& context, int channel) {
  return {ChannelAt(channel), Headers(path, context)};
}

Result<std::vector<wire::Payload>> Connection::Send(const CallHeaders& headers,
                                                    const Message& request, Message& reply,
                                                    std::span<const wire::BorrowedBytes> payloads) {
  const grpc::ByteBuffer sent = wire::Encode(request, payloads);
  const absl::Duration spin = ToDuration(options_.spin);
  grpc::ByteBuffer received;
  const auto exchange = [&](Http2Connection& link) {
    return UnaryCall(link, sent, spin, received);
  };
  if (const std::optional<Status> status = CallOnLink(headers, {headers.deadline}, exchange)) {
    KS_RETURN_IF_ERROR(*status);
  } else {
    Result<grpc::ByteBuffer> result = UnaryCall({ChannelAt(0), headers}, sent, spin);
    NoteIfStopping(result.status());
    KS_ASSIGN_OR_RETURN(received, std::move(result));
  }
  return wire::Decode(received, reply, kMaxReplyFieldBytes);
}

void Connection::NoteIfStopping(const Status& status) {
  if (status.code() == StatusCode::kUnavailable && status.reason() == ErrorReason::kNotRun) {
    stopping_ = true;
  }
}

Result<std::vector<wire::Payload>> Connection::Exchange(
    const char* path, const Message& request, Message& reply, const CallContext& context,
    std::span<const wire::BorrowedBytes> payloads) {
  auto result = Send(Headers(path, context), request, reply, payloads);
  if (!result.ok()) return HandleError(result.status());
  return result;
}

Status Connection::Call(const char* path, const Message& request, Message& reply,
                        const CallContext& context) {
  return Exchange(path, request, reply, context, {}).status();
}

Status Connection::Query(const char* path, const Message& request, Message& reply,
                         const CallContext& context) {
  CallHeaders headers = Headers(path, context);
  headers.session.clear();
  return HandleServerError(Send(headers, request, reply).status());
}

Result<bool> Connection::IsServing(const CallContext& context) {
  // The health check's messages are encoded like these: one string, and one enum.
  constexpr int kServing = 1;
  const google::protobuf::StringValue whole_server;
  google::protobuf::Int32Value state;
  KS_RETURN_IF_ERROR(Query(wire::kHealthCheckPath, whole_server, state, context));
  return state.value() == kServing;
}

Status Connection::CheckHealth(const CallContext& context) {
  KS_ASSIGN_OR_RETURN(const bool is_serving, IsServing(context));
  if (!is_serving) return HandleError(Unavailable("it reports that it is not serving"));
  stopping_ = false;
  serving_ = true;
  return {};
}

Result<bool> Connection::ChangesInPlace(const std::string& op, const std::string& input,
                                        const CallContext& context) {
  {
    const absl::MutexLock lock(&mutex_);
    const auto known = in_place_inputs_.find(op);
    if (known != in_place_inputs_.end()) return std::ranges::count(known->second, input) > 0;
  }
  v1::ListOpsRequest request;
  request.set_op(op);
  v1::ListOpsResponse reply;
  KS_RETURN_IF_ERROR(Query(wire::kListOpsPath, request, reply, context));
  if (reply.ops_size() != 1) return InvalidArgument("unknown operator ", Quote(op));
  std::vector<std::string> in_place;
  for (const v1::InputSchema& schema : reply.ops(0).inputs()) {
    if (schema.in_place()) in_place.push_back(schema.name());
  }
  const absl::MutexLock lock(&mutex_);
  in_place_inputs_[op] = in_place;
  return std::ranges::count(in_place, input) > 0;
}

Status Connection::HandleError(const Status& status) {
  if (status.reason() == ErrorReason::kSessionLost) RenewSessionIfLost();
  return HandleServerError(status);
}

Status Connection::HandleServerError(const Status& status) {
  if (status.code() == StatusCode::kUnauthenticated) ReloadToken();
  if (status.code() != StatusCode::kUnavailable) return status;
  serving_ = false;
  // The idle ones may be dead too, and would each fail a call to find that out.
  link_pool_.CloseIdle();
  {
    const absl::MutexLock lock(&mutex_);
    std::fill(channels_.begin() + 1, channels_.end(), nullptr);
  }
  return status.WithContext(
      StrCat("the server at ", Quote(address()), " is unavailable", tls_ ? " over TLS" : ""));
}

Status Connection::NoAnswer() {
  return HandleServerError(
      Unavailable("no answer within ", options_.connect_timeout.count(), " s"));
}

Status Connection::Release(const std::string& handle, Stored kind) {
  {
    const absl::MutexLock lock(&mutex_);
    const bool was_due = release_on_close_.erase(handle) > 0;
    if (closed_ && (was_due || !options_.session)) return {};
  }
  Unreleased one;
  one.Add(handle, kind);
  return HandleError(ReleaseNow(one));
}

std::string Connection::NewReleaseKey() {
  return absl::StrCat(release_key_prefix_, ++release_keys_);
}

void Connection::ReleaseIfOrphaned(const Status& failure, const std::string& release_key) {
  if (!MayStillRun(failure)) return;
  const absl::MutexLock lock(&mutex_);
  unreleased_.keys.push_back(release_key);
}

void Connection::ReleaseOnClose(const std::string& handle, Stored kind) {
  const absl::MutexLock lock(&mutex_);
  if (options_.session && !closed_) release_on_close_.emplace(handle, kind);
}

Status Connection::Unregister(const std::string& region) {
  if (closed() && !options_.session) return {};
  // The answer takes as long as the requests do, so it is awaited only from a server that answers.
  Status status = IsServing({DeadlineAfter(options_.connect_timeout)}).status();
  if (status.ok()) {
    return HandleError(UnregisterNow({region}, {DeadlineAfter(options_.stall_timeout)}));
  }
  const absl::MutexLock lock(&mutex_);
  unreleased_regions_.push_back(region);
  return status;
}

Status Connection::ReadLimits(const CallContext& context) {
  v1::ServerInfoResponse info;
  const Status status = Query(wire::kServerInfoPath, v1::ServerInfoRequest(), info, context);
  if (status.code() == StatusCode::kDeadlineExceeded) return NoAnswer();
  if (status.code() == StatusCode::kUnimplemented) {
    return HandleServerError(Unavailable("it does not serve ", wire::kServiceName));
  }
  KS_RETURN_IF_ERROR(status);
  // The other half is room for the steps. A limit of 0 would let the server choose.
  const auto limit = static_cast<int64_t>(info.limits().message_bytes() / 2);
  inline_bytes_ = std::max<int64_t>(1, std::min(options_.inline_bytes, limit));
  return {};
}

Status Connection::OpenSession(const CallContext& context) {
  v1::OpenSessionRequest request;
  request.set_idle_seconds(options_.session_idle.count());
  v1::OpenSessionResponse reply;
  KS_RETURN_IF_ERROR(Query(wire::kOpenSessionPath, request, reply, context));
  {
    const absl::MutexLock lock(&mutex_);
    session_ = reply.session();
    // A hold that has broken must be open again well before the session expires.
    maintenance_period_ =
        std::min(ToDuration(options_.refresh_period),
                 std::max(absl::Seconds(reply.idle_seconds() / 4), absl::Milliseconds(10)));
    // All of these belonged to the old session, or to a server that has since restarted.
    anchor_ = std::make_shared<char>();
    unreleased_ = {};
    unreleased_regions_.clear();
    in_place_inputs_.clear();
    std::fill(channels_.begin() + 1, channels_.end(), nullptr);
    ++session_number_;
    if (established_) NoteRenewal();
  }
  hold_.reset();
  HoldSession(std::min(context.deadline - absl::Now(), kHousekeepingTimeout));
  return {};
}

bool Connection::HoldSession(absl::Duration timeout) {
  if (hold_ && hold_->Drain()) return true;
  hold_ = std::make_unique<StreamCall>(Target(wire::kHoldSessionPath, {}), timeout);
  if (hold_->Write(wire::Encode(v1::HoldSessionRequest()))) hold_->WritesDone();
  if (grpc::ByteBuffer first; !hold_->Read(first)) hold_.reset();
  return hold_ != nullptr;
}

void Connection::RenewSessionIfLost() {
  if (options_.session) return;
  const absl::MutexLock lock(&session_mutex_);
  // Another thread may have replaced it already. Releasing nothing is the cheapest way to ask.
  if (closed() || ReleaseNow({}).reason() != ErrorReason::kSessionLost) return;
  // If this fails, the next call that finds the session gone tries again.
  static_cast<void>(OpenSession({DeadlineAfter(options_.connect_timeout)}));
}

void Connection::ReloadToken() {
  if (token_file_.empty()) return;
  const Result<std::string> token = ReadTokenFile(token_file_);
  if (!token.ok()) return;
  const absl::MutexLock lock(&mutex_);
  if (std::exchange(authorization_, Bearer(*token)) != Bearer(*token)) NoteRenewal();
}

Status Connection::ReleaseNow(const Unreleased& due) {
  if (!due.programs.empty()) {
    v1::ReleaseProgramsRequest request;
    for (const std::string& handle : due.programs) request.add_handles(handle);
    v1::ReleaseProgramsResponse reply;
    Status status =
        Send(Headers(wire::kReleaseProgramsPath, Housekeeping()), request, reply).status();
    if (IsWorthRepeating(status)) {
      const absl::MutexLock lock(&mutex_);
      std::ranges::copy(due.programs, std::back_inserter(unreleased_.programs));
    }
    if (due.handles.empty() && due.keys.empty()) return status;
  }
  v1::ReleaseTensorsRequest request;
  for (const std::string& handle : due.handles) request.add_handles(handle);
  for (const std::string& key : due.keys) request.add_release_keys(key);
  v1::ReleaseTensorsResponse reply;
  Status status = Send(Headers(wire::kReleaseTensorsPath, Housekeeping()), request, reply).status();
  if (IsWorthRepeating(status)) {
    const absl::MutexLock lock(&mutex_);
    std::ranges::copy(due.handles, std::back_inserter(unreleased_.handles));
    std::ranges::copy(due.keys, std::back_inserter(unreleased_.keys));
  }
  return status;
}

Status Connection::UnregisterNow(const std::vector<std::string>& regions,
                                 const CallContext& context) {
  v1::UnregisterRegionsRequest request;
  for (const std::string& region : regions) request.add_names(region);
  v1::UnregisterRegionsResponse reply;
  Status status = Send(Headers(wire::kUnregisterRegionsPath, context), request, reply).status();
  if (IsWorthRepeating(status)) {
    const absl::MutexLock lock(&mutex_);
    unreleased_regions_.insert(unreleased_regions_.end(), regions.begin(), regions.end());
  }
  return status;
}

bool Connection::AwaitNextRound() {
  const absl::MutexLock lock(&mutex_);
  return !mutex_.AwaitWithTimeout(absl::Condition(&closed_), maintenance_period_);
}

void Connection::Maintain(bool check_health) {
  link_pool_.CloseIdle(kLinkIdleTime);
  if (!Establish().ok()) return;
  if ((check_health || !serving_) && !CheckHealth(Housekeeping()).ok()) serving_ = false;

  session_mutex_.Lock();
  const bool lacks_hold = !options_.session && !HoldSession(kHousekeepingTimeout);
  session_mutex_.Unlock();
  mutex_.Lock();
  const Unreleased due = std::exchange(unreleased_, {});
  const std::vector<std::string> regions = std::exchange(unreleased_regions_, {});
  mutex_.Unlock();
  // A call in the session finds out why a hold was refused, and keeps the session alive meanwhile.
  if (lacks_hold || !due.empty()) static_cast<void>(HandleError(ReleaseNow(due)));
  if (!regions.empty()) static_cast<void>(UnregisterNow(regions, Housekeeping()));
}

}  // namespace kernelserve::client::internal
