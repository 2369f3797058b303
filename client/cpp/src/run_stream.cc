#include "kernelserve/client/run_stream.h"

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
       internal::Scope scope)
      : connection_(std::move(connection)),
        among_replicas_(among_replicas),
        options_(std::move(options)),
        scope_(std::move(scope)),
        call_(connection_->Target(wire::kRunStreamPath, scope_), std::nullopt),
        reader_(&Impl::ReadReplies, this) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    call_.WritesDone();
    reader_.join();
    for (const grpc::ByteBuffer& message : replies_) Discard(message);
  }

  Status Send(std::span<const Step> steps) {
    if (among_replicas_) {
      internal::Placement placement = internal::Placement::Of(steps);
      placement.Require(connection_->address());
      KS_RETURN_IF_ERROR(placement.CheckAgreement());
    }
    const std::scoped_lock sending(send_mutex_);
    KS_ASSIGN_OR_RETURN(internal::PendingRun run,
                        internal::PendingRun::Prepare(*connection_, steps, options_, scope_));
    const bool written = call_.Write(wire::Encode(run.request(), run.payloads()));
    std::unique_lock lock(mutex_);
    if (!written) {
      changed_.wait(lock, [this] { return !end_.ok(); });
      return end_;
    }
    pending_.push_back(std::move(run));
    return {};
  }

  Result<RunResult> Receive() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return pending_.empty() || !replies_.empty() || !end_.ok(); });
    if (pending_.empty()) return FailedPrecondition("every request has been received");
    internal::PendingRun run = std::move(pending_.front());
    pending_.pop_front();
    if (replies_.empty()) return end_;
    const grpc::ByteBuffer message = replies_.front();
    replies_.pop_front();
    lock.unlock();

    v1::RunStreamResponse reply;
    KS_ASSIGN_OR_RETURN(const std::vector<wire::Payload> payloads, wire::Decode(message, reply));
    if (reply.error().code() == 0) return run.Finish(reply.result(), payloads);
    Status status = connection_->Diagnose(wire::FromProto(reply.error()));
    run.NoteFailure(status);
    return status;
  }

  void Cancel() { call_.Cancel(); }

 private:
  void ReadReplies() {
    for (grpc::ByteBuffer message; call_.Read(message);) {
      const std::scoped_lock lock(mutex_);
      replies_.push_back(message);
      changed_.notify_all();
    }
    const Status status = call_.Finish();
    Status end = connection_->Diagnose(status.ok() ? Unavailable("it ended the stream") : status);
    const std::scoped_lock lock(mutex_);
    end_ = std::move(end);
    changed_.notify_all();
  }

  // Releases the resident outputs of a reply that nobody received.
  void Discard(const grpc::ByteBuffer& message) {
    v1::RunStreamResponse reply;
    if (!wire::Decode(message, reply).ok()) return;
    for (const v1::StepResult& step : reply.result().steps()) {
      for (const v1::Output& output : step.outputs()) {
        if (!output.has_resident()) continue;
        static_cast<void>(connection_->Release(output.resident().handle()));
      }
    }
  }

  const std::shared_ptr<internal::Connection> connection_;
  const bool among_replicas_;
  const CallOptions options_;
  const internal::Scope scope_;
  internal::StreamCall call_;

  std::mutex send_mutex_;  // Taken before mutex_.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<internal::PendingRun> pending_;  // Sent, and not yet received.
  std::deque<grpc::ByteBuffer> replies_;
  Status end_;  // An error once the stream has ended.

  std::thread reader_;
};

RunStream::RunStream(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
RunStream::RunStream(RunStream&& other) noexcept = default;
RunStream& RunStream::operator=(RunStream&& other) noexcept = default;
RunStream::~RunStream() = default;

Status RunStream::Send(const Step& step) { return impl_->Send({&step, 1}); }
Status RunStream::Send(const std::vector<Step>& steps) { return impl_->Send(steps); }
Result<RunResult> RunStream::Receive() { return impl_->Receive(); }
void RunStream::Cancel() { impl_->Cancel(); }

Result<RunStream> Client::OpenRunStream(const CallOptions& options) const {
  return replicas_->Call<RunStream>(
      {.at_home = true}, options, [&](internal::Connection& connection, internal::Scope scope) {
        scope.deadline = internal::DeadlineAfter(options.timeout);
        return RunStream(std::make_unique<RunStream::Impl>(
            connection.shared_from_this(), replicas_->replicated(), options, std::move(scope)));
      });
}

}  // namespace kernelserve::client
