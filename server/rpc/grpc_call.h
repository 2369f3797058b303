// A Call on gRPC's generic asynchronous interface.
#pragma once

#include <absl/synchronization/mutex.h>
#include <grpcpp/generic/async_generic_service.h>

#include <deque>
#include <optional>

#include "server/rpc/call.h"
#include "server/rpc/methods.h"

namespace kernelserve::rpc {

// Driven by its queue's threads, and by the engine's threads, which write replies themselves to
// save a hop.
class GrpcCall final : public Call {
 public:
  enum class Event : uint8_t { kAccepted, kRead, kWritten, kFinished, kDone };

  struct Tag {
    GrpcCall* call;
    Event event;
  };

  explicit GrpcCall(Service& service) : service_(service) {}

  // For the queue.
  void Listen(grpc::AsyncGenericService& generic, grpc::ServerCompletionQueue& queue);
  std::string_view path() const { return context_.method(); }
  Clock::time_point arrival() const { return arrival_; }
  // `method` is null for an unknown path.
  void Accept(const Method* method);
  // True when gRPC holds no more tags of this call.
  bool Handle(Event event, bool ok);
  // Whether the queue need not listen for another call on account of this one.
  bool replaced() const { return replaced_; }
  void set_replaced(bool replaced) { replaced_ = replaced; }

  // For the server, from any thread. Tick drops a call that has waited `stall` for its peer.
  void Tick(Clock::duration stall);
  void Abort(const Status& status);
  // True while a call that a shutdown must wait for is unanswered.
  bool HoldsUpShutdown();

  // For the handler, which runs with the mutex held.
  Service& service() override { return service_; }
  const Peer& peer() const override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return peer_; }
  std::string_view session_name() const override;
  std::string_view header(const char* key) const override { return Header(context_, key); }
  bool is_late() const override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return late_; }
  Result<engine::Caller> MakeCaller() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OfferToRunInline(engine::Caller& caller) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Read(ReadTimeout timeout) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t TakeSlot() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Send(uint64_t slot, Outgoing outgoing) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  size_t unsent() const override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return outbox_.size() + (writing_since_ ? 1 : 0);
  }
  void Finish(Status status) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void set_rpc_label(std::string_view rpc) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    rpc_label_ = rpc;
  }
  void set_op_label(std::string_view op) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    op_label_ = op;
  }
  void set_request_id(std::string id) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    request_id_ = std::move(id);
  }
  void Report(const CallOutcome& outcome) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

 private:
  void RunLocked(absl::FunctionRef<Status()> body) override;

  void Run(absl::FunctionRef<Status()> body) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteSize(const grpc::ByteBuffer& message);
  Status Admit(const Method& method) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnRead(bool ok) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnWritten(bool ok) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnDone() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(const Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Abandon() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End(const Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Service& service_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Tag accepted_tag_ = {this, Event::kAccepted};
  Tag read_tag_ = {this, Event::kRead};
  Tag written_tag_ = {this, Event::kWritten};
  Tag finished_tag_ = {this, Event::kFinished};
  Tag done_tag_ = {this, Event::kDone};

  // These are set as the call is accepted, before any other thread can see it.
  bool replaced_ = true;
  Clock::time_point arrival_;

  absl::Mutex mutex_;
  int tags_out_ ABSL_GUARDED_BY(mutex_) = 0;
  bool accepted_ ABSL_GUARDED_BY(mutex_) = false;
  bool done_ ABSL_GUARDED_BY(mutex_) = false;
  bool background_ ABSL_GUARDED_BY(mutex_) = false;
  bool late_ ABSL_GUARDED_BY(mutex_) = false;
  bool holds_up_shutdown_ ABSL_GUARDED_BY(mutex_) = false;
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;  // No further message is sent or handled.
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;      // No further operation starts.
  bool authenticated_ ABSL_GUARDED_BY(mutex_) = false;
  Peer peer_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point deadline_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::max();
  std::shared_ptr<std::atomic<bool>> cancelled_ ABSL_GUARDED_BY(mutex_);
  std::string_view rpc_label_ ABSL_GUARDED_BY(mutex_) = "unknown";
  std::string_view op_label_ ABSL_GUARDED_BY(mutex_);
  std::string request_id_ ABSL_GUARDED_BY(mutex_);

  std::optional<engine::Reservation> inline_offer_ ABSL_GUARDED_BY(mutex_);
  bool running_inline_ ABSL_GUARDED_BY(mutex_) = false;

  grpc::ByteBuffer incoming_ ABSL_GUARDED_BY(mutex_);
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool half_closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<Clock::time_point> owed_message_since_ ABSL_GUARDED_BY(mutex_);

  std::deque<std::optional<Outgoing>> outbox_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_slot_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Clock::time_point> writing_since_ ABSL_GUARDED_BY(mutex_);
  std::optional<Status> final_status_ ABSL_GUARDED_BY(mutex_);

  std::unique_ptr<Handler> handler_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelserve::rpc
