#include "client/cpp/src/call.h"

#include <grpcpp/channel.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {

// A gRPC channel, and the completion queues that its ended calls left for later ones.
class Channel {
 public:
  using Queue = std::unique_ptr<grpc::CompletionQueue>;

  explicit Channel(std::shared_ptr<grpc::Channel> channel) : channel_(std::move(channel)) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  ~Channel() {
    for (const Queue& queue : idle_) {
      queue->Shutdown();
      void* tag = nullptr;
      bool ok = false;
      while (queue->Next(&tag, &ok)) {
      }
    }
  }

  const std::shared_ptr<grpc::Channel>& get() const { return channel_; }

  Queue TakeQueue() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return std::make_unique<grpc::CompletionQueue>();
    Queue queue = std::move(idle_.back());
    idle_.pop_back();
    return queue;
  }

  // It must have no operation under way.
  void ReturnQueue(Queue queue) {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(queue));
  }

 private:
  std::shared_ptr<grpc::Channel> channel_;
  std::mutex mutex_;
  std::vector<Queue> idle_;
};

namespace {

// gRPC's own words for a call that was cut off by a server that stopped or died.
bool WasDropped(const grpc::Status& status) {
  // Later releases word a passed deadline so too.
  if (status.error_code() == grpc::DEADLINE_EXCEEDED) return false;
  const std::string message = status.error_message();
  return status.error_code() == grpc::CANCELLED || message.starts_with("Stream removed") ||
         message.starts_with("Received RST_STREAM");
}

// The outcome of one operation, and its tag in the queue.
using Outcome = std::optional<bool>;

// A call's context and its own completion queue, which the waiting threads take turns to poll.
class CallDriver {
 public:
  CallDriver(const CallTarget& target, std::optional<Seconds> stall_timeout)
      : channel_(target.channel), stall_timeout_(stall_timeout), queue_(channel_->TakeQueue()) {
    context_.set_deadline(target.head.deadline);
    target.head.VisitMetadata(
        [&](const char* name, const std::string& value) { context_.AddMetadata(name, value); });
  }
  CallDriver(const CallDriver&) = delete;
  CallDriver& operator=(const CallDriver&) = delete;

  ~CallDriver() { channel_->ReturnQueue(std::move(queue_)); }

  grpc::ClientContext* context() { return &context_; }
  grpc::CompletionQueue* queue() { return queue_.get(); }

  void Cancel() {
    cancelled_ = true;
    context_.TryCancel();
  }

  // Calls start(tag), and waits for that operation.
  template <typename Start>
  bool Do(Start start) {
    Outcome outcome;
    start(&outcome);
    std::unique_lock lock(mutex_);
    while (!outcome) {
      if (polling_) {
        polled_.wait(lock);
        continue;
      }
      polling_ = true;
      lock.unlock();
      const auto [tag, ok] = Poll();
      lock.lock();
      *tag = ok;
      polling_ = false;
      polled_.notify_all();
    }
    return *outcome;
  }

  // The same for a call that has one operation, and so one thread.
  template <typename Start>
  void DoOnly(Seconds spin, Start start) {
    void* tag = this;
    bool ok = false;
    start(tag);
    for (const Deadline end = DeadlineAfter(spin); Deadline::clock::now() < end;) {
      const auto polled = queue_->AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
      if (polled == grpc::CompletionQueue::GOT_EVENT) return;
    }
    queue_->Next(&tag, &ok);
  }

  // At the deadline gRPC drops the messages that were not yet read, but keeps an OK that has come.
  bool IsLate() const { return Deadline::clock::now() >= context_.deadline(); }

  Status Explain(const grpc::Status& status) const {
    if (status.ok()) return {};
    if (!cancelled_ && WasDropped(status)) return Dropped(context_.deadline());
    if (stalled_) return Stalled(stall_timeout_.value_or(Seconds()));
    return wire::FromGrpc(status).WithRetryAfterMs(RetryHint());
  }

 private:
  int32_t RetryHint() const {
    const auto& trailers = context_.GetServerTrailingMetadata();
    const auto hint = trailers.find(wire::kRetryAfterKey);
    int32_t milliseconds = 0;
    if (hint != trailers.end()) {
      std::from_chars(hint->second.begin(), hint->second.end(), milliseconds);
    }
    return std::max(milliseconds, 0);
  }

  std::pair<Outcome*, bool> Poll() {
    void* tag = nullptr;
    bool ok = false;
    if (queue_->AsyncNext(&tag, &ok, DeadlineAfter(stall_timeout_)) ==
        grpc::CompletionQueue::TIMEOUT) {
      stalled_ = true;
      Cancel();
      queue_->Next(&tag, &ok);
    }
    return {static_cast<Outcome*>(tag), ok};
  }

  std::shared_ptr<Channel> channel_;
  std::optional<Seconds> stall_timeout_;
  std::atomic<bool> stalled_ = false;
  std::atomic<bool> cancelled_ = false;
  Channel::Queue queue_;
  grpc::ClientContext context_;
  std::mutex mutex_;
  std::condition_variable polled_;
  bool polling_ = false;
};

// gRPC takes a URI, in which a socket's path must be escaped.
std::string TargetOf(const std::string& address) {
  if (SocketPath(address).empty()) return address;
  std::string target;
  for (const char c : address) {
    const auto byte = static_cast<unsigned char>(c);
    if (std::isalnum(byte) != 0 || c == '/' || c == ':') {
      target += c;
    } else {
      constexpr std::string_view kHex = "0123456789ABCDEF";
      target += {'%', kHex[byte >> 4], kHex[byte & 15]};
    }
  }
  return target;
}

}  // namespace

Deadline DeadlineAfter(std::optional<Seconds> timeout) {
  constexpr Seconds kForever(1e9);  // Much more would overflow the clock.
  if (!timeout || !(*timeout < kForever)) return Deadline::max();
  return Deadline::clock::now() +
         std::chrono::duration_cast<Deadline::duration>(std::max(*timeout, Seconds(0)));
}

void CallHead::VisitMetadata(
    const std::function<void(const char*, const std::string&)>& visit) const {
  if (!session.empty()) visit(wire::kSessionKey, session);
  if (!token.empty()) visit("authorization", "Bearer " + token);
  if (!traceparent.empty()) visit("traceparent", traceparent);
}

Status DeadlinePassed() { return DeadlineExceeded("the deadline passed"); }

Status Stalled(Seconds stall_timeout) {
  return DeadlineExceeded("the transfer made no progress for ", stall_timeout.count(), " s");
}

Status Dropped(Deadline deadline) {
  if (Deadline::clock::now() >= deadline) return DeadlinePassed();
  return Unavailable("the server dropped the call, as it does when it stops");
}

std::shared_ptr<Channel> NewChannel(const Endpoint& endpoint, const std::optional<TlsFiles>& tls) {
  grpc::ChannelArguments arguments;
  wire::TuneChannel(arguments);
  // Of gRPC's optional filters, which each call passes through, only the deadline's is wanted.
  arguments.SetInt(GRPC_ARG_MINIMAL_STACK, 1);
#ifdef GRPC_ARG_ENABLE_DEADLINE_CHECKS  // Later releases always keep deadlines.
  arguments.SetInt(GRPC_ARG_ENABLE_DEADLINE_CHECKS, 1);
#endif
  if (!MayBeProxied(endpoint)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (!endpoint.name.empty()) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, endpoint.name);
  const auto credentials = tls ? grpc::SslCredentials({tls->ca, tls->key, tls->certificate})
                               : grpc::InsecureChannelCredentials();
  return std::make_shared<Channel>(
      grpc::CreateCustomChannel(TargetOf(endpoint.address), credentials, arguments));
}

bool IsBroken(Channel& channel) {
  return channel.get()->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE;
}

Result<grpc::ByteBuffer> UnaryCall(const CallTarget& target, const grpc::ByteBuffer& request,
                                   Seconds spin) {
  CallDriver driver(target, std::nullopt);
  const std::string path = target.head.path;  // gRPC keeps a pointer to it.
  const auto call = grpc::GenericStub(target.channel->get())
                        .PrepareUnaryCall(driver.context(), path, request, driver.queue());
  call->StartCall();
  grpc::ByteBuffer reply;
  grpc::Status status;
  driver.DoOnly(spin, [&](void* tag) { call->Finish(&reply, &status, tag); });
  KS_RETURN_IF_ERROR(driver.Explain(status));
  if (reply.Length() == 0 && driver.IsLate()) return DeadlinePassed();
  return reply;
}

class StreamCall::Impl : public CallDriver {
 public:
  using CallDriver::CallDriver;

  std::string path;  // gRPC keeps a pointer to it.
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
  bool finished = false;
  std::atomic<bool> ended_late = false;
};

StreamCall::StreamCall(const CallTarget& target, std::optional<Seconds> stall_timeout)
    : impl_(std::make_unique<Impl>(target, stall_timeout)) {
  impl_->path = target.head.path;
  impl_->call = grpc::GenericStub(target.channel->get())
                    .PrepareCall(impl_->context(), impl_->path, impl_->queue());
  // If this fails, so does every later operation.
  impl_->Do([&](void* tag) { impl_->call->StartCall(tag); });
}

StreamCall::~StreamCall() {
  if (impl_->finished) return;
  Cancel();
  static_cast<void>(Finish());
}

bool StreamCall::Write(const grpc::ByteBuffer& message) {
  return impl_->Do([&](void* tag) { impl_->call->Write(message, tag); });
}

bool StreamCall::WritesDone() {
  return impl_->Do([&](void* tag) { impl_->call->WritesDone(tag); });
}

bool StreamCall::Read(grpc::ByteBuffer& message) {
  message.Clear();
  if (impl_->Do([&](void* tag) { impl_->call->Read(&message, tag); })) return true;
  impl_->ended_late = impl_->IsLate();
  return false;
}

Status StreamCall::Finish() {
  impl_->finished = true;
  grpc::Status status;
  impl_->Do([&](void* tag) { impl_->call->Finish(&status, tag); });
  if (status.ok() && impl_->ended_late) return DeadlinePassed();
  return impl_->Explain(status);
}

void StreamCall::Cancel() { impl_->Cancel(); }

}  // namespace kernelserve::client::internal
