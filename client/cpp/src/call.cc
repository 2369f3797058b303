#include "client/cpp/src/call.h"

#include <grpcpp/channel.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>

#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {
namespace {

// The outcome of one operation, and its tag in the queue.
using Outcome = std::optional<bool>;

// A call's context and its own completion queue, which the waiting threads take turns to poll.
class CallDriver {
 public:
  CallDriver(const CallTarget& target, std::optional<Seconds> stall_timeout)
      : stall_timeout_(stall_timeout) {
    context_.set_deadline(target.deadline);
    if (!target.session.empty()) context_.AddMetadata(wire::kSessionKey, target.session);
  }
  CallDriver(const CallDriver&) = delete;
  CallDriver& operator=(const CallDriver&) = delete;

  ~CallDriver() {
    queue_.Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok)) {
    }
  }

  grpc::ClientContext* context() { return &context_; }
  grpc::CompletionQueue* queue() { return &queue_; }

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

  Status Explain(const grpc::Status& status) const {
    // gRPC cancels the calls that reach a server in the moment that it stops listening.
    if (status.error_code() == grpc::CANCELLED && !cancelled_) {
      return Unavailable("the server dropped the call, as it does when it stops");
    }
    if (status.ok() || !stalled_) return wire::FromGrpc(status);
    return DeadlineExceeded("the transfer made no progress for ",
                            stall_timeout_.value_or(Seconds()).count(), " s");
  }

 private:
  std::pair<Outcome*, bool> Poll() {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, DeadlineAfter(stall_timeout_)) ==
        grpc::CompletionQueue::TIMEOUT) {
      stalled_ = true;
      Cancel();
      queue_.Next(&tag, &ok);
    }
    return {static_cast<Outcome*>(tag), ok};
  }

  std::optional<Seconds> stall_timeout_;
  std::atomic<bool> stalled_ = false;
  std::atomic<bool> cancelled_ = false;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::mutex mutex_;
  std::condition_variable polled_;
  bool polling_ = false;
};

bool IsLoopback(std::string_view address) {
  return address.starts_with("localhost:") || address.starts_with("127.") ||
         address.starts_with("[::1]");
}

}  // namespace

Deadline DeadlineAfter(std::optional<Seconds> timeout) {
  constexpr Seconds kForever(1e9);  // Much more would overflow the clock.
  if (!timeout || !(*timeout < kForever)) return Deadline::max();
  return Deadline::clock::now() +
         std::chrono::duration_cast<Deadline::duration>(std::max(*timeout, Seconds(0)));
}

std::shared_ptr<grpc::Channel> NewChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  wire::TuneChannel(arguments);
  // gRPC would send even these to $http_proxy.
  if (IsLoopback(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

bool IsBroken(grpc::Channel& channel) {
  return channel.GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE;
}

Result<grpc::ByteBuffer> UnaryCall(const CallTarget& target, const grpc::ByteBuffer& request) {
  CallDriver driver(target, std::nullopt);
  const auto call = grpc::GenericStub(target.channel)
                        .PrepareUnaryCall(driver.context(), target.path, request, driver.queue());
  call->StartCall();
  grpc::ByteBuffer reply;
  grpc::Status status;
  driver.Do([&](void* tag) { call->Finish(&reply, &status, tag); });
  KS_RETURN_IF_ERROR(driver.Explain(status));
  return reply;
}

class StreamCall::Impl : public CallDriver {
 public:
  using CallDriver::CallDriver;

  std::string path;  // gRPC keeps a pointer to it.
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
  bool finished = false;
};

StreamCall::StreamCall(const CallTarget& target, std::optional<Seconds> stall_timeout)
    : impl_(std::make_unique<Impl>(target, stall_timeout)) {
  impl_->path = target.path;
  impl_->call =
      grpc::GenericStub(target.channel).PrepareCall(impl_->context(), impl_->path, impl_->queue());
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
  return impl_->Do([&](void* tag) { impl_->call->Read(&message, tag); });
}

Status StreamCall::Finish() {
  impl_->finished = true;
  grpc::Status status;
  impl_->Do([&](void* tag) { impl_->call->Finish(&status, tag); });
  return impl_->Explain(status);
}

void StreamCall::Cancel() { impl_->Cancel(); }

}  // namespace kernelserve::client::internal
