#include "client/cpp/src/channel.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/channel.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <atomic>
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
    const absl::MutexLock lock(&mutex_);
    if (idle_.empty()) return std::make_unique<grpc::CompletionQueue>();
    Queue queue = std::move(idle_.back());
    idle_.pop_back();
    return queue;
  }

  // It must have no operation under way.
  void ReturnQueue(Queue queue) {
    const absl::MutexLock lock(&mutex_);
    idle_.push_back(std::move(queue));
  }

 private:
  std::shared_ptr<grpc::Channel> channel_;
  absl::Mutex mutex_;
  std::vector<Queue> idle_ ABSL_GUARDED_BY(mutex_);
};

namespace {

// The library tells its own failures apart by their wording alone.
bool NeverReachedServer(const grpc::Status& status) {
  const std::string message = status.error_message();
  return status.error_code() == grpc::UNAVAILABLE &&
         (message.starts_with("failed to connect to all addresses") ||
          message.ends_with("RST_STREAM with error code 7"));  // REFUSED_STREAM.
}

// A server that stopped or died cut the call off.
bool WasDropped(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  if (code == grpc::DEADLINE_EXCEEDED || code == grpc::RESOURCE_EXHAUSTED) return false;
  const std::string message = status.error_message();
  return code == grpc::CANCELLED || message.starts_with("Stream removed") ||
         message.starts_with("Received RST_STREAM");
}

// The outcome of one operation, and its tag in the queue.
using Outcome = std::optional<bool>;

// A call's context and its own completion queue, which the waiting threads take turns to poll.
class CallDriver {
 public:
  CallDriver(const CallTarget& target, absl::Duration stall_timeout)
      : channel_(target.channel), stall_timeout_(stall_timeout), queue_(channel_->TakeQueue()) {
    context_.set_deadline(absl::ToChronoTime(target.headers.deadline));
    for (const auto& [name, value] : target.headers.Metadata()) {
      if (!value.empty()) context_.AddMetadata(std::string(name), std::string(value));
    }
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
    return Await(outcome);
  }

  bool Await(const Outcome& outcome) {
    const absl::MutexLock lock(&mutex_);
    while (!outcome) {
      if (polling_) {
        polled_.Wait(&mutex_);
        continue;
      }
      polling_ = true;
      mutex_.Unlock();
      const auto [tag, ok] = Poll();
      mutex_.Lock();
      *tag = ok;
      polling_ = false;
      polled_.SignalAll();
    }
    return *outcome;
  }

  // Completes an operation that has ended, if there is one. No other thread may be waiting.
  bool TryComplete() {
    void* tag = nullptr;
    bool ok = false;
    const auto polled = queue_->AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
    if (polled != grpc::CompletionQueue::GOT_EVENT) return false;
    *static_cast<Outcome*>(tag) = ok;
    return true;
  }

  // Do, for a call that has one operation and so needs no lock.
  template <typename Start>
  void DoOnly(absl::Duration spin, Start start) {
    Outcome outcome;
    start(&outcome);
    for (const absl::Time end = absl::Now() + spin; absl::Now() < end;) {
      if (TryComplete()) return;
    }
    void* tag = nullptr;
    bool ok = false;
    queue_->Next(&tag, &ok);
  }

  // At the deadline gRPC drops the messages that were not yet read, but keeps an OK that has come.
  bool IsLate() const { return std::chrono::system_clock::now() >= context_.deadline(); }

  Status Explain(const grpc::Status& status) const {
    if (status.ok()) return {};
    if (NeverReachedServer(status)) return MarkNotRun(wire::FromGrpc(status));
    if (!cancelled_ && WasDropped(status)) return Dropped(absl::FromChrono(context_.deadline()));
    if (stalled_) return Stalled(stall_timeout_);
    ErrorDetails details;
    for (const auto& [name, value] : context_.GetServerTrailingMetadata()) {
      details.Add({name.data(), name.size()}, {value.data(), value.size()});
    }
    return details.ApplyTo(wire::FromGrpc(status));
  }

 private:
  std::pair<Outcome*, bool> Poll() {
    void* tag = nullptr;
    bool ok = false;
    // It waits in two halves, so that a process that was paused still looks for what has arrived.
    const auto wait_half = [&] {
      const auto end = absl::ToChronoTime(absl::Now() + stall_timeout_ / 2);
      return queue_->AsyncNext(&tag, &ok, end) == grpc::CompletionQueue::GOT_EVENT;
    };
    if (!wait_half() && !wait_half()) {  // NOLINT(misc-redundant-expression)
      stalled_ = true;
      Cancel();
      queue_->Next(&tag, &ok);
    }
    return {static_cast<Outcome*>(tag), ok};
  }

  std::shared_ptr<Channel> channel_;
  absl::Duration stall_timeout_;
  std::atomic<bool> stalled_ = false;
  std::atomic<bool> cancelled_ = false;
  Channel::Queue queue_;
  grpc::ClientContext context_;
  absl::Mutex mutex_;
  absl::CondVar polled_;
  bool polling_ ABSL_GUARDED_BY(mutex_) = false;
};

// gRPC takes a URI, in which a socket's path must be escaped.
std::string TargetOf(const std::string& address) {
  if (SocketPath(address).empty()) return address;
  std::string target;
  for (const char c : address) {
    const bool is_plain = absl::ascii_isalnum(c) || c == '/' || c == ':';
    target += is_plain ? std::string(1, c) : absl::StrFormat("%%%02X", static_cast<uint8_t>(c));
  }
  return target;
}

}  // namespace

std::shared_ptr<Channel> NewChannel(const Endpoint& endpoint, const std::optional<TlsFiles>& tls) {
  grpc::ChannelArguments arguments;
  wire::TuneChannel(arguments);
  // With no retry policy, gRPC repeats only a call that the server never saw, as after a GOAWAY.
  // For that it must keep the request, which it does up to this size.
  arguments.SetInt(GRPC_ARG_PER_RPC_RETRY_BUFFER_SIZE, 8 << 20);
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
                                   absl::Duration spin) {
  CallDriver driver(target, absl::InfiniteDuration());
  const std::string path = target.headers.path;  // gRPC keeps a pointer to it.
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
  // The read that Drain leaves under way. It has no outcome until it ends.
  grpc::ByteBuffer drained;
  Outcome drain_outcome = true;
};

StreamCall::StreamCall(const CallTarget& target, absl::Duration stall_timeout)
    : impl_(std::make_unique<Impl>(target, stall_timeout)) {
  impl_->path = target.headers.path;
  impl_->call = grpc::GenericStub(target.channel->get())
                    .PrepareCall(impl_->context(), impl_->path, impl_->queue());
  // If this fails, so does every later operation.
  impl_->Do([&](void* tag) { impl_->call->StartCall(tag); });
}

StreamCall::~StreamCall() {
  if (impl_->finished) return;
  Cancel();
  impl_->Await(impl_->drain_outcome);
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

bool StreamCall::Drain() {
  Outcome& outcome = impl_->drain_outcome;
  while (outcome.has_value() || impl_->TryComplete()) {
    if (!*outcome) return false;
    outcome.reset();
    impl_->drained.Clear();
    impl_->call->Read(&impl_->drained, &outcome);
  }
  return true;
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
