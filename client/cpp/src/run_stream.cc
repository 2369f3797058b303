#include "kernelserve/client/run_stream.h"

#include <absl/synchronization/mutex.h>

#include <deque>
#include <utility>

#include "client/cpp/src/replica_set.h"
#include "client/cpp/src/request.h"
#include "kernelserve/client.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client {

// A thread of its own reads the replies. Otherwise a caller who sends many requests before
// receiving any would fill the connection in both directions, and wait for ever.
class RunStream::Impl {
 public:
  Impl(std::shared_ptr<internal::Connection> connection, bool among_replicas, CallOptions options,
       internal::CallContext context)
      : connection_(std::move(connection)),
        among_replicas_(among_replicas),
        options_(std::move(options)),
        context_(std::move(context)),
        call_(connection_->Target(wire::kRunStreamPath, context_)),
        reader_(&Impl::ReadReplies, this) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): a Result throws only if it is read unchecked.
  ~Impl() {
    call_.WritesDone();
    reader_.join();
    for (const grpc::ByteBuffer& message : replies_) Discard(message);
    // After Cancel, the requests without a reply may still be running.
    for (size_t i = replies_.size(); i < pending_.size(); ++i) {
      static_cast<void>(pending_[i].Fail(end_));
    }
  }

  // `work` is a span of steps, or a program's call.
  template <typename Work>
  Status Send(const Work& work) {
    if (among_replicas_) {
      internal::Placement placement = internal::Placement::Of(work);
      placement.Require(connection_->address());
      KS_RETURN_IF_ERROR(placement.CheckAgreement());
    }
    const absl::MutexLock sending(&send_mutex_);
    KS_ASSIGN_OR_RETURN(internal::PendingRun run,
                        internal::PendingRun::Prepare(*connection_, work, options_, context_));
    if (!call_.Write(wire::Encode(run.request(), run.payloads()))) return run.Fail(AwaitEnd());
    const absl::MutexLock lock(&mutex_);
    pending_.push_back(std::move(run));
    return {};
  }

  Result<RunResult> Receive() {
    absl::ReleasableMutexLock lock(&mutex_);
    mutex_.Await(absl::Condition(this, &Impl::CanReceive));
    if (pending_.empty()) return FailedPrecondition("every request has been received");
    internal::PendingRun run = std::move(pending_.front());
    pending_.pop_front();
    if (replies_.empty()) {
      lock.Release();
      return run.Fail(AwaitEnd());
    }
    const grpc::ByteBuffer message = replies_.front();
    replies_.pop_front();
    lock.Release();

    v1::RunStreamResponse reply;
    KS_ASSIGN_OR_RETURN(const std::vector<wire::Payload> payloads,
                        wire::Decode(message, reply, wire::kMaxStepFieldBytes));
    if (reply.error().code() == 0) return run.Finish(reply.result(), payloads);
    return run.Fail(connection_->HandleError(wire::FromProto(reply.error())));
  }

  void Cancel() { call_.Cancel(); }

 private:
  bool HasEnded() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !end_.ok(); }
  bool CanReceive() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return pending_.empty() || !replies_.empty() || HasEnded();
  }

  Status AwaitEnd() {
    const absl::MutexLock lock(&mutex_);
    mutex_.Await(absl::Condition(this, &Impl::HasEnded));
    return end_;
  }

  void ReadReplies() {
    for (grpc::ByteBuffer message; call_.Read(message);) {
      const absl::MutexLock lock(&mutex_);
      replies_.push_back(message);
    }
    const Status status = call_.Finish();
    Status end =
        connection_->HandleError(status.ok() ? Unavailable("it ended the stream") : status);
    const absl::MutexLock lock(&mutex_);
    end_ = std::move(end);
  }

  // Releases the resident outputs of a reply that nobody received.
  void Discard(const grpc::ByteBuffer& message) {
    v1::RunStreamResponse reply;
    if (!wire::Decode(message, reply, wire::kMaxStepFieldBytes).ok()) return;
    const auto release = [&](const auto& outputs) {
      for (const v1::Output& output : outputs) {
        if (!output.has_resident()) continue;
        static_cast<void>(connection_->Release(output.resident().handle()));
      }
    };
    release(reply.result().outputs());
    for (const v1::StepResult& step : reply.result().steps()) release(step.outputs());
  }

  const std::shared_ptr<internal::Connection> connection_;
  const bool among_replicas_;
  const CallOptions options_;
  const internal::CallContext context_;
  internal::StreamCall call_;

  absl::Mutex send_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  absl::Mutex mutex_;
  std::deque<internal::PendingRun> pending_ ABSL_GUARDED_BY(mutex_);  // Sent, and not yet received.
  std::deque<grpc::ByteBuffer> replies_ ABSL_GUARDED_BY(mutex_);
  Status end_ ABSL_GUARDED_BY(mutex_);  // An error once the stream has ended.

  std::thread reader_;
};

RunStream::RunStream(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
RunStream::RunStream(RunStream&& other) noexcept = default;
RunStream& RunStream::operator=(RunStream&& other) noexcept = default;
RunStream::~RunStream() = default;

Status RunStream::Send(const Step& step) { return impl_->Send(std::span(&step, 1)); }
Status RunStream::Send(const std::vector<Step>& steps) { return impl_->Send(std::span(steps)); }
Status RunStream::Send(const ProgramCall& call) { return impl_->Send(call); }
Result<RunResult> RunStream::Receive() { return impl_->Receive(); }
void RunStream::Cancel() { impl_->Cancel(); }

Result<RunStream> Client::OpenRunStream(const CallOptions& options) const {
  return replicas_->Call<RunStream>(
      {.at_home = true}, options,
      [&](internal::Connection& connection, internal::CallContext context) {
        context.deadline = internal::DeadlineAfter(options.timeout);
        return RunStream(std::make_unique<RunStream::Impl>(
            connection.shared_from_this(), replicas_->replicated(), options, std::move(context)));
      });
}

}  // namespace kernelserve::client
