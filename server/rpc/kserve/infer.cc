// ModelInfer and ModelStreamInfer.
#include <google/protobuf/io/coded_stream.h>

#include "proto/wire_convert.h"
#include "server/rpc/kserve/translate.h"
#include "server/rpc/messages.h"
#include "server/rpc/pipelined.h"

namespace kernelserve::rpc::kserve {
namespace {

using inference::ModelInferRequest;
using inference::ModelInferResponse;
using inference::ModelStreamInferResponse;
using RunResult = Result<engine::RunResult>;

// What is known of a request while it runs.
struct InferState {
  Clock::time_point arrival = Clock::now();
  std::string id = {};
  Model model = {};
  std::string_view op = "unknown";
  std::shared_ptr<engine::Session> session = nullptr;
  std::vector<std::string> release = {};
};

void Describe(const engine::RunResult& result, const std::string& device,
              ModelInferResponse& response) {
  auto& parameters = *response.mutable_parameters();
  parameters["device"].set_string_param(device);
  if (result.steps.empty()) {
    parameters["replayed"].set_bool_param(result.replayed);
  } else {
    parameters["kernel"].set_string_param(result.steps[0].kernel->name);
    parameters["config"].set_string_param(result.steps[0].config);
  }
  parameters["queue_us"].set_double_param(result.timing.queue_us);
  parameters["upload_us"].set_double_param(result.timing.upload_us);
  parameters["kernel_us"].set_double_param(result.timing.kernel_us);
  parameters["download_us"].set_double_param(result.timing.download_us);
  parameters["total_us"].set_double_param(result.timing.total_us);
  if (result.timing.batch_calls == 0) return;
  parameters["batch_calls"].set_int64_param(result.timing.batch_calls);
  parameters["batch_rows"].set_int64_param(result.timing.batch_rows);
}

// A message whose one field is `inner`. No tensor is copied.
Result<grpc::ByteBuffer> Nest(const grpc::ByteBuffer& inner, uint32_t field) {
  using google::protobuf::io::CodedOutputStream;
  constexpr uint32_t kLengthDelimited = 2;
  std::array<uint8_t, 16> head = {};
  uint8_t* end = CodedOutputStream::WriteTagToArray((field << 3) | kLengthDelimited, head.data());
  end = CodedOutputStream::WriteVarint64ToArray(inner.Length(), end);
  std::vector<grpc::Slice> slices;
  KS_RETURN_IF_ERROR(wire::FromGrpc(inner.Dump(&slices)));
  slices.emplace(slices.begin(), head.data(), static_cast<size_t>(end - head.data()));
  return grpc::ByteBuffer(slices.data(), slices.size());
}

class InferBase : public Handler {
 public:
  InferBase(Call& call, std::shared_ptr<Statistics> statistics)
      : Handler(call), statistics_(std::move(statistics)) {}

 protected:
  // Fills in as much of the state as it can, even on an error. `done` gets it with the result.
  template <typename Done>
  Status Submit(const grpc::ByteBuffer& message, InferState& state, Done done) {
    engine::Caller caller;
    Result<engine::RunRequest> run = Read(message, state, caller);
    Status status = run.status();
    if (status.ok()) {
      const auto finish = [this, state, done](const RunResult& result) {
        Record(state, result);
        return done(state, result);
      };
      status = Run(std::move(caller), *std::move(run), call().Bind<engine::RunResult>(finish));
    }
    if (!status.ok()) Record(state, status);
    return status;
  }

  // An encoded ModelInferResponse, whose tensors gRPC borrows.
  Outgoing Answer(const InferState& state, const engine::RunResult& result) {
    call().service().metrics.ObserveRun(state.op, result);
    // A preloaded tensor stays, as does one that someone else has released meanwhile.
    if (!state.release.empty())
      std::ignore = engine().store().Release(*state.session, state.release);
    ModelInferResponse response;
    Identify(state, response);
    Describe(result, engine().device().id, response);
    std::vector<wire::BorrowedBytes> payloads;
    std::vector<std::string> handles;
    for (const engine::Output& output :
         result.steps.empty() ? result.outputs : result.steps[0].outputs) {
      if (const auto* kept = std::get_if<engine::TensorInfo>(&output.value)) {
        (*response.mutable_parameters())[StrCat(kResident, output.name)].set_string_param(
            kept->handle);
        handles.push_back(kept->handle);
        continue;
      }
      // An output in shared memory still has a raw slot, which is empty.
      const auto* shared = std::get_if<engine::SharedTensor>(&output.value);
      const auto& [spec, data] = shared != nullptr ? engine::InlineOutput{shared->spec, {}}
                                                   : std::get<engine::InlineOutput>(output.value);
      inference::InferTensor& tensor = *response.add_outputs();
      tensor.set_name(std::string(output.name));
      tensor.set_datatype(std::string(DatatypeOf(spec.dtype).name));
      tensor.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
      payloads.push_back(Borrow(data));
      if (shared == nullptr) continue;
      auto& parameters = *tensor.mutable_parameters();
      parameters[kSharedRegion].set_string_param(shared->region);
      parameters[kSharedOffset].set_int64_param(static_cast<int64_t>(shared->offset));
      parameters[kSharedBytes].set_int64_param(spec.bytes());
    }
    return {wire::Encode(response, payloads, ModelInferResponse::kRawOutputContentsFieldNumber),
            ReleaseLater(engine(), state.session, std::move(handles))};
  }

  void Identify(const InferState& state, ModelInferResponse& response) const {
    // Triton's clients wait for this on a stream, where a request could have several responses.
    if (is_pipelined())
      (*response.mutable_parameters())["triton_final_response"].set_bool_param(true);
    response.set_id(state.id);
    if (state.model.op == nullptr) return;
    response.set_model_name(state.model.name());
    response.set_model_version(kModelVersion);
  }

 private:
  Result<engine::RunRequest> Read(const grpc::ByteBuffer& message, InferState& state,
                                  engine::Caller& caller) {
    ModelInferRequest request;
    KS_ASSIGN_OR_RETURN(std::vector<wire::Payload> raw,
                        wire::Decode(message, request, wire::kMaxFieldBytes,
                                     ModelInferRequest::kRawInputContentsFieldNumber));
    KS_RETURN_IF_ERROR(CheckId(request.id()));
    state.id = request.id();
    KS_ASSIGN_OR_RETURN(state.model, FindModel(engine().registry(), call().service().options.models,
                                               request.model_name(), request.model_version()));
    state.op = state.model.stored != nullptr ? "program" : std::string_view(state.model.op->name);
    KS_ASSIGN_OR_RETURN(caller, call().MakeCaller());
    caller.arrival = state.arrival;
    state.session = caller.session;
    size_t overhead_bytes = message.Length();
    for (const wire::Payload& payload : raw) overhead_bytes -= payload.size();
    KS_ASSIGN_OR_RETURN(Inference inference,
                        Translate(request, std::move(raw), state.model, engine().store(), caller));
    inference.run.overhead_bytes = static_cast<int64_t>(overhead_bytes);
    state.release = std::move(inference.release);
    return std::move(inference.run);
  }

  void Record(const InferState& state, const RunResult& result) {
    if (state.model.op != nullptr)
      statistics_->Record(state.model, result, Clock::now() - state.arrival);
  }

  const std::shared_ptr<Statistics> statistics_;
};

class InferHandler final : public InferBase {
 public:
  using InferBase::InferBase;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    InferState state;
    Status status = Submit(message, state, [this](const InferState& done, const RunResult& result) {
      if (result.ok()) call().Reply(Answer(done, *result));
      return result.status();
    });
    call().set_op_label(state.op);
    call().set_request_id(std::move(state.id));
    return status;
  }
};

class StreamInferHandler final : public Pipelined<InferBase, InferState> {
 public:
  using Pipelined::Pipelined;

 private:
  std::string_view rpc_label() const override { return "ModelStreamInfer"; }

  Result<Outgoing> Respond(const InferState& state, const RunResult& result) override {
    if (result.ok()) {
      Outgoing answer = Answer(state, *result);
      KS_ASSIGN_OR_RETURN(
          answer.message,
          Nest(answer.message, ModelStreamInferResponse::kInferResponseFieldNumber));
      return answer;
    }
    if (call().header("triton_grpc_error") == "true") {
      // Later requests of the stream may have run, so the request's own reason would mislead.
      return Outgoing{.error = result.status().WithReason(ErrorReason::kNone)};
    }
    ModelStreamInferResponse response;
    response.set_error_message(wire::SafeMessage(
        StrCat(StatusCodeName(result.status().code()), ": ", result.status().message())));
    Identify(state, *response.mutable_infer_response());
    return Outgoing{wire::Encode(response)};
  }
};

}  // namespace

std::vector<Method> InferMethods(const std::shared_ptr<Statistics>& statistics) {
  return {{"/inference.GRPCInferenceService/ModelInfer", MakeWith<InferHandler>(statistics),
           WhileDraining::kToDeliver},
          {"/inference.GRPCInferenceService/ModelStreamInfer",
           MakeWith<StreamInferHandler>(statistics)}};
}

}  // namespace kernelserve::rpc::kserve
