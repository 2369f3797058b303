#include "server/rpc/grpc_call.h"

#include <absl/strings/str_cat.h>

#include "proto/wire_channel.h"
#include "proto/wire_convert.h"
#include "server/engine/common/catch_exceptions.h"
#include "server/rpc/trace_context.h"

namespace kernelserve::rpc {
namespace {

Clock::time_point SteadyDeadline(std::chrono::system_clock::time_point deadline) {
  const auto left = deadline - std::chrono::system_clock::now();
  return left > std::chrono::years(1) ? Clock::time_point::max() : Clock::now() + left;
}

void Drop(const Outgoing& outgoing) {
  if (outgoing.on_dropped) outgoing.on_dropped();
}

// Without an identity or a session, the connections of one host or Unix user count as one client.
std::string ClientOf(const Peer& peer, std::string_view session) {
  if (!peer.owner.identity.empty()) return peer.owner.identity;
  if (!session.empty()) return std::string(session);
  if (peer.owner.unix_user) return absl::StrCat("unix:", *peer.owner.unix_user);
  return peer.address.substr(0, peer.address.rfind(':'));
}

}  // namespace

void GrpcCall::Run(absl::FunctionRef<Status()> body) {
  if (const Status status = engine::CatchExceptions(body); !status.ok()) Fail(status);
}

void GrpcCall::RunLocked(absl::FunctionRef<Status()> body) {
  const absl::MutexLock lock(&mutex_);
  Run(body);
}

void GrpcCall::Listen(grpc::AsyncGenericService& generic, grpc::ServerCompletionQueue& queue) {
  const absl::MutexLock lock(&mutex_);
  tags_out_ = 2;
  context_.AsyncNotifyWhenDone(&done_tag_);
  generic.RequestCall(&context_, &stream_, &queue, &queue, &accepted_tag_);
}

void GrpcCall::Accept(const Method* method) {
  const absl::MutexLock lock(&mutex_);
  accepted_ = true;
  background_ = method != nullptr && method->is_background;
  if (!background_) ++service_.unanswered_calls;
  late_ = service_.draining;
  holds_up_shutdown_ = !late_ && !background_;
  arrival_ = Clock::now();
  deadline_ = SteadyDeadline(context_.deadline());
  peer_.address = context_.peer();
  Run([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) -> Status {
    if (method == nullptr) return Unimplemented("unknown method ", Quote(path()));
    rpc_label_ = method->path.substr(method->path.rfind('/') + 1);
    KS_RETURN_IF_ERROR(Admit(*method));
    handler_ = method->make_handler(*this);
    handler_->OnStart();
    return {};
  });
}

Status GrpcCall::Admit(const Method& method) {
  if (!method.is_probe) {
    KS_RETURN_IF_ERROR(service_.authenticator.Admit(context_, peer_));
    authenticated_ = true;
  }
  if (!late_ || method.while_draining == WhileDraining::kAlways) return {};
  holds_up_shutdown_ = method.while_draining == WhileDraining::kToDeliver && service_.delivering();
  return holds_up_shutdown_ ? Status() : ShuttingDown();
}

bool GrpcCall::Handle(Event event, bool ok) {
  const absl::MutexLock lock(&mutex_);
  if (event == Event::kRead) OnRead(ok);
  if (const auto reserved_thread = std::exchange(inline_offer_, std::nullopt)) {
    running_inline_ = true;
    mutex_.Unlock();
    service_.engine.RunInline();
    mutex_.Lock();
    running_inline_ = false;
  }
  if (event == Event::kWritten) OnWritten(ok);
  if (event == Event::kDone) done_ = true;
  // Another thread may hand over the done tag first. It comes only for a call that was accepted.
  if (done_ && accepted_) OnDone();
  if (event == Event::kAccepted && !ok) --tags_out_;
  return --tags_out_ == 0;
}

void GrpcCall::NoteSize(const grpc::ByteBuffer& message) {
  constexpr size_t kHeavyBytes = 16 << 10;
  if (message.Length() >= kHeavyBytes) service_.polling.NoteHeavyWork();
}

void GrpcCall::OnRead(bool ok) {
  reading_ = false;
  half_closed_ = !ok;
  owed_message_since_.reset();
  grpc::ByteBuffer message;
  message.Swap(&incoming_);
  if (ended_ || final_status_) return;
  if (ok) NoteSize(message);
  Run([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return ok ? engine::NotRun(handler_->OnMessage(message)) : handler_->OnHalfClose();
  });
}

void GrpcCall::OnWritten(bool ok) {
  writing_since_.reset();
  if (!ok) Fail(Cancelled("the caller has gone"));
  Flush();
  if (!ended_ && !final_status_)
    Run([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return handler_->OnSent(); });
}

void GrpcCall::OnDone() {
  if (ended_) return;
  Abandon();
  End(Cancelled("the caller has gone"));
}

void GrpcCall::Tick(Clock::duration stall) {
  const absl::MutexLock lock(&mutex_);
  if (!accepted_) return;
  const Clock::time_point cutoff = Clock::now() - stall;
  if (writing_since_ && *writing_since_ < cutoff && !background_) {
    // A status cannot pass a message that the caller does not read.
    Abandon();
    if (!ended_) End(DeadlineExceeded("the caller does not read its reply"));
    context_.TryCancel();
  } else if (owed_message_since_ && *owed_message_since_ < cutoff) {
    Fail(DeadlineExceeded("no message came for ", std::chrono::duration<double>(stall).count(),
                          " seconds"));
  } else if (!ended_ && !final_status_) {
    Run([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      if (authenticated_) KS_RETURN_IF_ERROR(service_.authenticator.CheckAgain(context_));
      return handler_->OnTick();
    });
  }
}

void GrpcCall::Abort(const Status& status) {
  const absl::MutexLock lock(&mutex_);
  if (accepted_) Fail(status);
}

bool GrpcCall::HoldsUpShutdown() {
  const absl::MutexLock lock(&mutex_);
  // The tag of a thread that is stuck on the device never comes back.
  return holds_up_shutdown_ && tags_out_ > (running_inline_ ? 1 : 0);
}

std::string_view GrpcCall::session_name() const { return Header(context_, wire::kSessionKey); }

Result<engine::Caller> GrpcCall::MakeCaller() {
  KS_ASSIGN_OR_RETURN(std::shared_ptr<engine::Session> session,
                      service_.engine.store().FindSession(session_name(), peer_.owner));
  if (!cancelled_) cancelled_ = std::make_shared<std::atomic<bool>>(abandoned_);
  return engine::Caller{.session = std::move(session),
                        .deadline = deadline_,
                        .cancelled = cancelled_,
                        .client = ClientOf(peer_, session_name()),
                        .sharing = peer_.sharing};
}

void GrpcCall::OfferToRunInline(engine::Caller& caller) {
  // Among other calls, this thread is better used for reading them.
  if (service_.unanswered_calls > 1) return;
  inline_offer_ = service_.inline_threads.TryReserve(1);
  caller.runs_inline = inline_offer_.has_value();
}

void GrpcCall::Read(ReadTimeout timeout) {
  if (reading_ || half_closed_ || ended_ || final_status_) return;
  reading_ = true;
  if (timeout == ReadTimeout::kStall) owed_message_since_ = Clock::now();
  ++tags_out_;
  stream_.Read(&incoming_, &read_tag_);
}

uint64_t GrpcCall::TakeSlot() {
  if (!abandoned_) outbox_.emplace_back();
  return next_slot_++;
}

void GrpcCall::Send(uint64_t slot, Outgoing outgoing) {
  if (abandoned_) {
    Drop(outgoing);
    return;
  }
  outbox_.at(outbox_.size() - (next_slot_ - slot)) = std::move(outgoing);
  Flush();
}

void GrpcCall::Finish(Status status) {
  if (!final_status_) final_status_ = std::move(status);
  Flush();
}

// Starts the next write or the finish, whichever is due. gRPC allows one at a time.
void GrpcCall::Flush() {
  if (ended_ || writing_since_) return;
  if (outbox_.empty()) {
    if (!final_status_) return;
    End(*final_status_);
    if (const int32_t wait_ms = final_status_->retry_after_ms(); wait_ms > 0) {
      context_.AddTrailingMetadata(wire::kRetryAfterKey, std::to_string(wait_ms));
    }
    if (const ErrorReason reason = final_status_->reason(); reason != ErrorReason::kNone) {
      context_.AddTrailingMetadata(wire::kReasonKey, std::string(ErrorReasonName(reason)));
    }
    ++tags_out_;
    stream_.Finish(wire::ToGrpc(*final_status_), &finished_tag_);
    return;
  }
  std::optional<Outgoing> next = std::exchange(outbox_.front(), std::nullopt);
  if (!next) return;
  outbox_.pop_front();
  if (!next->error.ok()) return Fail(next->error);
  NoteSize(next->message);
  writing_since_ = Clock::now();
  ++tags_out_;
  if (outbox_.empty() && final_status_ && final_status_->ok()) {
    End({});
    stream_.WriteAndFinish(next->message, {}, grpc::Status::OK, &written_tag_);
  } else {
    stream_.Write(next->message, &written_tag_);
  }
}

void GrpcCall::Fail(const Status& status) {
  if (ended_ || abandoned_) return;
  Abandon();
  final_status_ = status;
  Flush();
}

void GrpcCall::Abandon() {
  abandoned_ = true;
  if (cancelled_) service_.engine.Cancel(*cancelled_);
  for (const std::optional<Outgoing>& outgoing : outbox_) {
    if (outgoing) Drop(*outgoing);
  }
  outbox_.clear();
}

// Counts before the answer leaves, so that a caller who has it also finds it in the metrics.
void GrpcCall::End(const Status& status) {
  ended_ = true;
  if (!background_) --service_.unanswered_calls;
  if (rpc_label_.empty()) return;
  const Clock::time_point now = Clock::now();
  // A caller whose deadline passes cancels, a little before the rounded deadline that it sent.
  const Clock::duration slack = std::chrono::milliseconds(10) + ((now - arrival_) / 100);
  const bool late = status.code() == StatusCode::kCancelled && now + slack >= deadline_;
  Report({rpc_label_, op_label_, request_id_,
          late ? DeadlineExceeded("the deadline passed") : status, arrival_});
}

void GrpcCall::Report(const CallOutcome& outcome) {
  const double seconds = engine::ToMicros(Clock::now() - outcome.arrival) * 1e-6;
  service_.metrics.CountRequest(outcome.rpc, outcome.op, outcome.status.code(), seconds);
  if (!service_.options.on_answer) return;
  std::string_view id = outcome.request_id;
  if (id.empty()) id = Header(context_, "x-request-id");
  std::string made;
  if (id.empty()) {
    made = service_.engine.store().epoch() + "-" + std::to_string(++service_.unnamed_requests);
    id = made;
  }
  const TraceContext trace = ParseTraceParent(Header(context_, "traceparent"));
  service_.options.on_answer({outcome.rpc, outcome.op, peer_.owner.identity, peer_.address, id,
                              trace.trace_id, trace.span_id, outcome.status, seconds});
}

}  // namespace kernelserve::rpc
