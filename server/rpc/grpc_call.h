// A Call on gRPC's generic asynchronous interface.
#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <deque>
#include <mutex>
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

  Service& service() override { return service_; }
  const Peer& peer() const override { return peer_; }
  std::string_view session_name() const override;
  std::string_view header(const char* key) const override { return Header(context_, key); }
  bool is_late() const override { return late_; }
  Result<engine::Caller> MakeCaller() override;
  void OfferHelp(engine::Caller& caller) override;
  void Read(Patience patience) override;
  uint64_t TakeSlot() override;
  void Send(uint64_t slot, Outgoing outgoing) override;
  size_t unsent() const override { return outbox_.size() + (writing_since_ ? 1 : 0); }
  void Finish(Status status) override;
  void set_rpc_label(std::string_view rpc) override { rpc_label_ = rpc; }
  void set_op_label(std::string_view op) override { op_label_ = op; }
  void set_request_id(std::string id) override { request_id_ = std::move(id); }
  void Report(const Answered& answered) override;

 private:
  void RunLocked(const std::function<Status()>& body) override;

  // These need the mutex.
  template <typename Body>
  void Run(const Body& body);
  void NoteSize(const grpc::ByteBuffer& message);
  Status Admit(const Method& method);
  void OnRead(bool ok);
  void OnWritten(bool ok);
  void OnDone();
  void Flush();
  void Fail(const Status& status);
  void Abandon();
  void End(const Status& status);

  Service& service_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Tag accepted_tag_ = {this, Event::kAccepted};
  Tag read_tag_ = {this, Event::kRead};
  Tag written_tag_ = {this, Event::kWritten};
  Tag finished_tag_ = {this, Event::kFinished};
  Tag done_tag_ = {this, Event::kDone};

  bool replaced_ = true;

  std::mutex mutex_;
  int tags_out_ = 0;
  bool accepted_ = false;
  bool done_ = false;
  bool background_ = false;
  bool late_ = false;
  bool holds_up_shutdown_ = false;
  bool abandoned_ = false;  // No further message is sent or handled.
  bool ended_ = false;      // No further operation starts.
  bool authenticated_ = false;
  Peer peer_;
  Clock::time_point arrival_;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::shared_ptr<std::atomic<bool>> cancelled_;
  std::string_view rpc_label_ = "unknown";
  std::string_view op_label_;
  std::string request_id_;

  std::optional<engine::Reservation> help_offered_;
  bool helping_ = false;

  grpc::ByteBuffer incoming_;
  bool reading_ = false;
  bool half_closed_ = false;
  std::optional<Clock::time_point> owed_message_since_;

  std::deque<std::optional<Outgoing>> outbox_;
  uint64_t next_slot_ = 0;
  std::optional<Clock::time_point> writing_since_;
  std::optional<Status> final_status_;

  std::unique_ptr<Handler> handler_;
};

}  // namespace kernelserve::rpc
