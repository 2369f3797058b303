#include "client/cpp/src/connection.h"

#include <algorithm>
#include <utility>

#include "kernelserve/v1/service.pb.h"
#include "proto/wire_channel.h"

namespace kernelserve::client::internal {
namespace {

// For calls that the user did not ask for, which must not hold up a destructor for long.
constexpr Seconds kHousekeepingTimeout(2);
constexpr int kMaxConnections = 64;
// A server's replies are trusted further than a client's requests.
constexpr size_t kMaxReplyFieldBytes = size_t{256} << 20;

Result<std::vector<wire::Payload>> Exchange(const CallTarget& target,
                                            const Connection::Message& request,
                                            Connection::Message& reply,
                                            std::span<const wire::BorrowedBytes> payloads = {}) {
  KS_ASSIGN_OR_RETURN(const grpc::ByteBuffer bytes,
                      UnaryCall(target, wire::Encode(request, payloads)));
  return wire::Decode(bytes, reply, kMaxReplyFieldBytes);
}

Status CheckOptions(const std::string& address, const ClientOptions& options) {
  if (address.find(':') == std::string::npos || address.starts_with("http:") ||
      address.starts_with("https:")) {
    return InvalidArgument("the server's address must be HOST:PORT, but is ", Quote(address));
  }
  if (options.connections < 0 || options.connections > kMaxConnections) {
    return InvalidArgument("connections must be from 0 to ", kMaxConnections, ", but is ",
                           options.connections);
  }
  // gRPC aborts on metadata that is not printable ASCII.
  const std::string session = options.session.value_or("");
  if (session.size() > 256 ||
      std::ranges::any_of(session, [](char c) { return c <= ' ' || c > '~'; })) {
    return InvalidArgument(Quote(session), " is not the name of a session");
  }
  return {};
}

bool IsTransient(const Status& status) {
  return status.code() == StatusCode::kUnavailable ||
         status.code() == StatusCode::kDeadlineExceeded;
}

}  // namespace

Result<std::shared_ptr<Connection>> Connection::Open(const std::string& address,
                                                     const ClientOptions& options) {
  KS_RETURN_IF_ERROR(CheckOptions(address, options));
  auto connection = std::make_shared<Connection>(address, options);
  KS_RETURN_IF_ERROR(connection->Greet());
  if (!options.session) KS_RETURN_IF_ERROR(connection->OpenSession());
  connection->keeper_ = std::thread(&Connection::KeepAlive, connection.get());
  return connection;
}

Connection::Connection(std::string address, ClientOptions options)
    : address_(std::move(address)),
      options_(std::move(options)),
      session_(options_.session.value_or("")) {
  if (options_.connections == 0) {
    options_.connections =
        std::clamp(static_cast<int>(std::thread::hardware_concurrency() / 2), 2, 8);
  }
  channels_.resize(options_.connections + 1);
}

void Connection::Close() {
  {
    const std::scoped_lock lock(renewal_mutex_, mutex_);
    if (std::exchange(closed_, true)) return;
  }
  closing_.notify_all();
  if (keeper_.joinable()) keeper_.join();
  if (options_.session || session().empty()) return;
  // If this fails, the session ends when it has been idle.
  v1::CloseSessionResponse reply;
  static_cast<void>(Exchange(Target(wire::kCloseSessionPath, DeadlineAfter(kHousekeepingTimeout)),
                             v1::CloseSessionRequest(), reply));
}

std::string Connection::session() const {
  const std::scoped_lock lock(mutex_);
  return session_;
}

Deadline Connection::DeadlineFor(const CallOptions& options) const {
  return DeadlineAfter(options.timeout ? options.timeout : options_.timeout);
}

CallTarget Connection::Target(const char* path, Deadline deadline, int lane) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<grpc::Channel>& channel = channels_[lane];
  // A broken channel fails calls without trying until its back-off ends. A new one tries at once.
  if (!channel || IsBroken(*channel)) channel = NewChannel(address_);
  return {channel, path, session_, deadline};
}

Result<std::vector<wire::Payload>> Connection::Call(const char* path, const Message& request,
                                                    Message& reply, Deadline deadline,
                                                    std::span<const wire::BorrowedBytes> payloads) {
  auto result = Exchange(Target(path, deadline), request, reply, payloads);
  if (!result.ok()) return Diagnose(result.status());
  return result;
}

Status Connection::Query(const char* path, const Message& request, Message& reply,
                         Deadline deadline) {
  CallTarget target = Target(path, deadline);
  target.session.clear();
  const Status status = Exchange(target, request, reply).status();
  return status.code() == StatusCode::kUnavailable ? Diagnose(status) : status;
}

Status Connection::Diagnose(const Status& status) {
  if (status.code() == StatusCode::kNotFound) RenewSessionIfLost();
  if (status.code() != StatusCode::kUnavailable) return status;
  return status.WithContext(StrCat("the server at ", Quote(address_), " is unavailable"));
}

Status Connection::Release(const std::string& handle) {
  {
    const std::scoped_lock lock(mutex_);
    if (closed_ && !options_.session) return {};
  }
  return Diagnose(ReleaseNow({handle}));
}

Status Connection::Greet() {
  v1::ServerInfoResponse info;
  const Status status = Query(wire::kServerInfoPath, v1::ServerInfoRequest(), info,
                              DeadlineAfter(options_.connect_timeout));
  if (status.code() == StatusCode::kDeadlineExceeded) {
    return Diagnose(Unavailable("no answer within ", options_.connect_timeout.count(), " s"));
  }
  if (status.code() == StatusCode::kUnimplemented) {
    return Diagnose(Unavailable("it speaks gRPC, but does not serve ", wire::kServiceName));
  }
  KS_RETURN_IF_ERROR(status);
  // The other half is room for the steps. A limit of 0 would let the server choose.
  const auto limit = static_cast<int64_t>(info.limits().message_bytes() / 2);
  options_.inline_bytes = std::max<int64_t>(1, std::min(options_.inline_bytes, limit));
  return {};
}

Status Connection::OpenSession() {
  v1::OpenSessionRequest request;
  request.set_idle_seconds(options_.session_idle.count());
  v1::OpenSessionResponse reply;
  KS_RETURN_IF_ERROR(
      Query(wire::kOpenSessionPath, request, reply, DeadlineAfter(options_.connect_timeout)));
  const std::scoped_lock lock(mutex_);
  session_ = reply.session();
  keep_alive_period_ = std::clamp(Seconds(reply.idle_seconds() / 4), Seconds(0.01), Seconds(10));
  unreleased_.clear();
  // After a restart the idle ones are dead, and would each fail a call to find that out.
  std::fill(channels_.begin() + 1, channels_.end(), nullptr);
  return {};
}

void Connection::RenewSessionIfLost() {
  if (options_.session) return;
  const std::scoped_lock renewal(renewal_mutex_);
  if (closed_ || ReleaseNow({}).code() != StatusCode::kNotFound) return;
  // If this fails, the next call that finds the session gone tries again.
  static_cast<void>(OpenSession());
}

Status Connection::ReleaseNow(const std::vector<std::string>& handles) {
  v1::ReleaseTensorsRequest request;
  for (const std::string& handle : handles) request.add_handles(handle);
  v1::ReleaseTensorsResponse reply;
  const CallTarget target = Target(wire::kReleaseTensorsPath, DeadlineAfter(kHousekeepingTimeout));
  Status status = Exchange(target, request, reply).status();
  if (IsTransient(status)) {
    const std::scoped_lock lock(mutex_);
    unreleased_.insert(unreleased_.end(), handles.begin(), handles.end());
  }
  return status;
}

void Connection::KeepAlive() {
  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, keep_alive_period_, [this] { return closed_; })) {
    const std::vector<std::string> handles = std::exchange(unreleased_, {});
    lock.unlock();
    // Releasing nothing is the cheapest call that names the session.
    if (!options_.session || !handles.empty()) static_cast<void>(Diagnose(ReleaseNow(handles)));
    lock.lock();
  }
}

}  // namespace kernelserve::client::internal
