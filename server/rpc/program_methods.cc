// The methods that store programs, and RunLoop. A single call of a program is a Run.
#include <algorithm>
#include <optional>

#include "kernelserve/v1/program.pb.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"
#include "server/engine/common/catch_exceptions.h"
#include "server/engine/plan/loop.h"
#include "server/rpc/messages.h"
#include "server/rpc/methods.h"

namespace kernelserve::rpc {
namespace {

void Describe(const engine::ProgramInfo& from, v1::ProgramInfo& program) {
  program.set_handle(from.handle);
  for (const auto& [name, in_place, declared, batched] : from.inputs) {
    v1::ProgramInput& input = *program.add_inputs();
    input.set_name(name);
    input.set_in_place(in_place);
    input.set_batched(batched);
    if (declared) *input.mutable_spec() = wire::ToProto(*declared);
  }
  for (const std::string& output : from.outputs) program.add_outputs(output);
  program.set_steps(static_cast<uint32_t>(from.steps));
  if (from.batch_axis) program.set_batch_axis(*from.batch_axis);
}

class CreateProgramHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    engine::Reservation turn;
    google::protobuf::Arena arena;
    auto& request = *v1::CreateProgramRequest::default_instance().New(&arena);
    KS_ASSIGN_OR_RETURN(std::vector<wire::Payload> payloads,
                        DecodeSteps(call().service(), message, request, turn));
    KS_ASSIGN_OR_RETURN(engine::Caller caller, call().MakeCaller());
    KS_RETURN_IF_ERROR(CheckReleaseKey(request.release_key()));
    caller.release_key = request.release_key();
    session_ = caller.session;
    KS_ASSIGN_OR_RETURN(
        engine::ProgramRequest program,
        ToEngine(request, std::move(payloads), message.Length(), engine().limits()));
    return engine().CreateProgram(
        std::move(caller), std::move(program),
        call().Bind<engine::ProgramInfo>([this](const auto& info) { return OnCreated(info); }));
  }

 private:
  Status OnCreated(const Result<engine::ProgramInfo>& info) {
    KS_RETURN_IF_ERROR(info.status());
    v1::CreateProgramResponse response;
    Describe(*info, *response.mutable_program());
    const auto release = [&store = engine().store(), session = session_, handle = info->handle] {
      std::ignore = store.ReleasePrograms(*session, {&handle, 1});
    };
    call().Reply({wire::Encode(response), release});
    return {};
  }

  std::shared_ptr<engine::Session> session_;
};

// It admits the loop's slices one after another, while the caller reads.
class LoopHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    call().Read(Call::ReadTimeout::kNone);
    if (!std::exchange(started_, true)) {
      const Status planned = engine::CatchExceptions([&] { return Start(message); });
      if (!planned.ok()) return End(engine::NotRun(planned));
    } else if (loop_) {
      loop_->Stop();
    }
    return Continue();
  }

  Status OnHalfClose() override {
    if (!started_) return Handler::OnHalfClose();
    half_closed_ = true;
    return Continue();
  }

  Status OnSent() override { return Continue(); }
  Status OnTick() override { return Continue(); }

 private:
  Status Start(const grpc::ByteBuffer& message) {
    call().set_op_label(kProgramLabel);
    v1::RunRequest request;
    KS_ASSIGN_OR_RETURN(std::vector<wire::Payload> payloads, wire::Decode(message, request));
    if (!request.call().has_loop()) return InvalidArgument("RunLoop needs a call that has a loop");
    KS_ASSIGN_OR_RETURN(engine::Caller caller, call().MakeCaller());
    KS_ASSIGN_OR_RETURN(caller.priority, ToEngine(request.priority()));
    KS_ASSIGN_OR_RETURN(engine::RunRequest run, ToEngine(request, std::move(payloads),
                                                         message.Length(), engine().limits()));
    id_ = request.id();
    call().set_request_id(id_);
    KS_ASSIGN_OR_RETURN(loop_, engine().PlanLoop(std::move(caller), std::move(run),
                                                 ToEngine(request.call().loop())));
    return {};
  }

  // Rounds that may be between the device and the network.
  uint64_t Window() const {
    constexpr int64_t kBytes = int64_t{16} << 20;
    return engine().congested() ? 1 : std::clamp<int64_t>(kBytes / loop_->reply_bytes(), 2, 64);
  }

  Status Continue() {
    if (outcome_ && (half_closed_ || draining() || Clock::now() > finish_by_)) {
      call().Finish(*outcome_);
    }
    if (!loop_) return {};
    loop_->AllowRoundsBelow(answered_ - call().unsent() + Window());
    if (advancing_) return {};
    if (loop_->is_over()) return End({});
    if (!loop_->may_advance()) return {};
    const auto on_round = call().Bind<engine::RunResult>(
        [this](const Result<engine::RunResult>& result) { return OnRound(*result); });
    const Status admitted = engine().Advance(
        loop_, on_round, call().Bind<uint64_t>([this](const Result<uint64_t>& rounds) {
          advancing_ = false;
          return rounds.ok() ? Continue() : End(rounds.status());
        }));
    advancing_ = admitted.ok();
    // The caller could not repeat a loop that has begun, so it waits here for room.
    if (admitted.ok() || (answered_ > 0 && admitted.retry_after_ms() > 0)) return {};
    return End(admitted);
  }

  Status OnRound(const engine::RunResult& result) {
    if (!loop_) return {};  // The watchdog has given up on it.
    call().service().metrics.ObserveRound(result);
    v1::RunResponse response;
    response.set_id(id_);
    response.set_device(engine().device().id);
    response.set_round(answered_++);
    const std::vector<wire::BorrowedBytes> payloads = ToProto(result, response);
    call().Send(call().TakeSlot(), {wire::Encode(response, payloads)});
    return Continue();
  }

  // A proxy may reset a call that ends while its request is open, and the caller then loses the
  // replies that it has not read. So an empty reply first asks the caller to half-close.
  Status End(Status status) {
    if (answered_ > 0) status = status.WithReason(ErrorReason::kNone).WithRetryAfterMs(0);
    loop_ = nullptr;
    outcome_ = std::move(status);
    finish_by_ = Clock::now() + engine::FromSeconds(call().service().options.stall_seconds);
    if (!half_closed_) call().Send(call().TakeSlot(), {wire::Encode(v1::RunResponse())});
    return Continue();
  }

  std::shared_ptr<engine::Loop> loop_;  // Null once it has ended.
  std::string id_;
  uint64_t answered_ = 0;
  std::optional<Status> outcome_;
  Clock::time_point finish_by_;
  bool started_ = false;
  bool half_closed_ = false;
  bool advancing_ = false;
};

Result<v1::ListProgramsResponse> ListPrograms(Call& call, const v1::ListProgramsRequest& request) {
  KS_ASSIGN_OR_RETURN(const engine::Caller caller, call.MakeCaller());
  const std::vector<std::string> handles(request.handles().begin(), request.handles().end());
  engine::TensorStore& store = call.service().engine.store();
  KS_ASSIGN_OR_RETURN(const std::vector<engine::ProgramInfo> infos,
                      request.models() && handles.empty()
                          ? store.ListModels()
                          : store.ListPrograms(*caller.session, handles));
  v1::ListProgramsResponse response;
  for (const engine::ProgramInfo& info : infos) Describe(info, *response.add_programs());
  return response;
}

Result<v1::ReleaseProgramsResponse> ReleasePrograms(Call& call,
                                                    const v1::ReleaseProgramsRequest& request) {
  KS_ASSIGN_OR_RETURN(const engine::Caller caller, call.MakeCaller());
  const std::vector<std::string> handles(request.handles().begin(), request.handles().end());
  KS_RETURN_IF_ERROR(call.service().engine.store().ReleasePrograms(*caller.session, handles));
  return v1::ReleaseProgramsResponse();
}

}  // namespace

std::vector<Method> ProgramMethods() {
  return {{wire::kCreateProgramPath, Make<CreateProgramHandler>},
          {wire::kRunLoopPath, Make<LoopHandler>},
          {wire::kListProgramsPath, Make<Immediate<v1::ListProgramsRequest, ListPrograms>>},
          {wire::kReleaseProgramsPath, Make<Immediate<v1::ReleaseProgramsRequest, ReleasePrograms>>,
           WhileDraining::kToDeliver}};
}

}  // namespace kernelserve::rpc
