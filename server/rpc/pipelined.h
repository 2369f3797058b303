// A stream of requests that run at once and are answered in order.
#pragma once

#include "server/engine/common/catch_exceptions.h"
#include "server/rpc/call.h"

namespace kernelserve::rpc {

// `Base` is a Handler with Submit(message, state, done). That notes in the state what it learns
// of a request, and either fails or later calls done(state, result).
template <typename Base, typename RequestState>
class Pipelined : public Base {
 public:
  using Base::Base;

  void OnStart() final {
    this->call().set_rpc_label({});  // Each request is counted instead.
    ReadMore();
  }

  Status OnMessage(const grpc::ByteBuffer& message) final {
    const uint64_t slot = this->call().TakeSlot();
    const auto respond = [this, slot](const RequestState& state,
                                      const Result<engine::RunResult>& result) -> Status {
      this->call().Report({rpc_label(), state.op, state.id, result.status(), state.arrival});
      KS_ASSIGN_OR_RETURN(Outgoing answer, Respond(state, result));
      this->call().Send(slot, std::move(answer));
      return {};
    };
    RequestState state;
    Status status = engine::CatchExceptions([&] { return this->Submit(message, state, respond); });
    if (!status.ok()) status = respond(state, engine::NotRun(status));
    ReadMore();
    return status;
  }

  Status OnHalfClose() final {
    this->call().Finish({});
    return {};
  }

  Status OnSent() final {
    ReadMore();
    return {};
  }

  Status OnTick() final {
    if (this->draining()) this->call().Finish(ShuttingDown());
    return {};
  }

 private:
  static constexpr size_t kMaxUnanswered = 256;

  bool is_pipelined() const final { return true; }
  virtual std::string_view rpc_label() const = 0;
  // The answer to one request, which may have failed. An error here ends the stream.
  virtual Result<Outgoing> Respond(const RequestState& state,
                                   const Result<engine::RunResult>& result) = 0;

  // A caller who sends faster than it is served is slowed down, not refused.
  void ReadMore() {
    const size_t window = this->engine().congested() ? 1 : kMaxUnanswered;
    if (this->call().unsent() < window) this->call().Read(Call::ReadTimeout::kNone);
  }
};

}  // namespace kernelserve::rpc
