// Run, RunStream and Benchmark.
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"
#include "server/rpc/messages.h"
#include "server/rpc/methods.h"
#include "server/rpc/pipelined.h"

namespace kernelserve::rpc {
namespace {

using RunResult = Result<engine::RunResult>;

// The registry's own text, never the caller's.
std::string_view OpLabel(const Registry& registry, std::string_view name) {
  const Result<const OpDef*> op = registry.FindOp(name);
  return op.ok() ? std::string_view((*op)->name) : "unknown";
}

std::string_view OpLabel(const Registry& registry, const v1::RunRequest& request) {
  if (request.has_call()) return kProgramLabel;
  if (request.steps().empty()) return "unknown";
  for (const v1::Step& step : request.steps()) {
    if (step.op() != request.steps(0).op()) return "mixed";
  }
  return OpLabel(registry, request.steps(0).op());
}

// What is known of a request while it runs.
struct RunState {
  Clock::time_point arrival = Clock::now();
  std::string id = {};
  std::string_view op = "unknown";
  std::shared_ptr<engine::Session> session = nullptr;
};

class RunHandlerBase : public Handler {
 public:
  using Handler::Handler;

 protected:
  // Fills in as much of the state as it can, even on an error. `done` gets it with the result.
  template <typename Done>
  Status Submit(const grpc::ByteBuffer& message, RunState& state, Done done) {
    engine::Reservation turn;
    google::protobuf::Arena arena;
    auto& request = *v1::RunRequest::default_instance().New(&arena);
    KS_ASSIGN_OR_RETURN(std::vector<wire::Payload> payloads,
                        DecodeSteps(call().service(), message, request, turn));
    if (request.id().size() <= kMaxIdBytes) state.id = request.id();
    state.op = OpLabel(engine().registry(), request);
    if (request.call().has_loop()) return InvalidArgument("only RunLoop takes a call with a loop");
    KS_ASSIGN_OR_RETURN(engine::Caller caller, call().MakeCaller());
    caller.arrival = state.arrival;
    KS_ASSIGN_OR_RETURN(caller.priority, ToEngine(request.priority()));
    KS_RETURN_IF_ERROR(CheckReleaseKey(request.release_key()));
    caller.release_key = request.release_key();
    state.session = caller.session;
    KS_ASSIGN_OR_RETURN(engine::RunRequest run, ToEngine(request, std::move(payloads),
                                                         message.Length(), engine().limits()));
    return Run(std::move(caller), std::move(run),
               call().Bind<engine::RunResult>(
                   [state, done](const RunResult& result) { return done(state, result); }));
  }

  // `response` is `envelope` or a field of it.
  Outgoing Answer(const RunState& state, const engine::RunResult& result, v1::RunResponse& response,
                  const google::protobuf::MessageLite& envelope) {
    call().service().metrics.ObserveRun(state.op, result);
    response.set_id(state.id);
    response.set_device(engine().device().id);
    const std::vector<wire::BorrowedBytes> payloads = ToProto(result, response);
    std::vector<std::string> handles;
    const auto note_handles = [&](const std::vector<engine::Output>& outputs) {
      for (const engine::Output& output : outputs) {
        const auto* resident = std::get_if<engine::TensorInfo>(&output.value);
        if (resident != nullptr) handles.push_back(resident->handle);
      }
    };
    for (const engine::StepResult& step : result.steps) note_handles(step.outputs);
    note_handles(result.outputs);
    return {wire::Encode(envelope, payloads),
            ReleaseLater(engine(), state.session, std::move(handles))};
  }
};

class RunHandler final : public RunHandlerBase {
 public:
  using RunHandlerBase::RunHandlerBase;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    RunState state;
    Status status = Submit(message, state, [this](const RunState& done, const RunResult& result) {
      if (!result.ok()) return result.status();
      google::protobuf::Arena arena;
      auto& response = *v1::RunResponse::default_instance().New(&arena);
      call().Reply(Answer(done, *result, response, response));
      return Status();
    });
    call().set_op_label(state.op);
    call().set_request_id(std::move(state.id));
    return status;
  }
};

class RunStreamHandler final : public Pipelined<RunHandlerBase, RunState> {
 public:
  using Pipelined::Pipelined;

 private:
  std::string_view rpc_label() const override { return "RunStream"; }

  Result<Outgoing> Respond(const RunState& state, const RunResult& result) override {
    v1::RunStreamResponse response;
    if (result.ok()) return Answer(state, *result, *response.mutable_result(), response);
    response.mutable_result()->set_id(state.id);
    *response.mutable_error() = wire::ToProto(result.status());
    return Outgoing{wire::Encode(response)};
  }
};

class BenchmarkHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    v1::BenchmarkRequest request;
    KS_ASSIGN_OR_RETURN(std::vector<wire::Payload> payloads, wire::Decode(message, request));
    call().set_op_label(OpLabel(engine().registry(), request.op()));
    KS_ASSIGN_OR_RETURN(engine::Caller caller, call().MakeCaller());
    KS_ASSIGN_OR_RETURN(engine::BenchmarkRequest benchmark,
                        ToEngine(request, std::move(payloads), message.Length()));
    return engine().Benchmark(std::move(caller), std::move(benchmark),
                              call().Bind<engine::BenchmarkResult>(
                                  [this](const auto& result) { return OnDone(result); }));
  }

 private:
  Status OnDone(const Result<engine::BenchmarkResult>& result) {
    KS_RETURN_IF_ERROR(result.status());
    v1::BenchmarkResponse response = ToProto(*result);
    response.set_device(engine().device().id);
    call().Reply({wire::Encode(response)});
    return {};
  }
};

}  // namespace

Result<std::vector<wire::Payload>> DecodeSteps(Service& service, const grpc::ByteBuffer& buffer,
                                               google::protobuf::MessageLite& message,
                                               engine::Reservation& turn) {
  Result<std::vector<wire::Payload>> payloads = wire::Decode(buffer, message);
  if (payloads.status().code() != StatusCode::kResourceExhausted) return payloads;
  std::optional<engine::Reservation> granted = service.long_messages.TryReserve(1);
  if (!granted) {
    constexpr int32_t kRetryMs = 200;
    return ResourceExhausted("the server is reading other requests of very many steps")
        .WithRetryAfterMs(kRetryMs);
  }
  turn = *std::move(granted);
  return wire::Decode(buffer, message, wire::kMaxStepFieldBytes);
}

bool Handler::OnlyFetchesResults(const engine::Caller& caller,
                                 const engine::RunRequest& request) const {
  bool any = false;
  for (const engine::Step& step : request.steps) {
    for (const auto& [name, input] : step.inputs) {
      const auto* resident = std::get_if<engine::ResidentInput>(&input);
      if (resident == nullptr) continue;
      const auto tensor = engine().store().FindSealed(*caller.session, resident->handle);
      if (!tensor.ok() || !(*tensor)->undelivered()) return false;
      any = true;
    }
  }
  return any;
}

std::vector<Method> RunMethods() {
  return {{wire::kRunPath, Make<RunHandler>, WhileDraining::kToDeliver},
          {wire::kRunStreamPath, Make<RunStreamHandler>},
          {wire::kBenchmarkPath, Make<BenchmarkHandler>}};
}

}  // namespace kernelserve::rpc
