// Requests, from their bytes through validation and planning to the CPU's kernels. An input is a
// byte that chooses Run, Benchmark, KServe's ModelInfer or a stored program, then the message.
#include <google/protobuf/text_format.h>

#include <future>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/harness/host_call.h"
#include "proto/wire_convert.h"
#include "server/engine/engine.h"
#include "server/engine/plan/loop.h"
#include "server/rpc/kserve/translate.h"
#include "server/rpc/messages.h"
#include "tests/fuzz/fuzzer.h"

namespace kernelserve::fuzz {
namespace {

enum class Method : uint8_t { kRun, kBenchmark, kInfer, kProgram };
constexpr int kMethods = 4;

// Its limits are low, so that whatever it admits ends soon.
engine::Engine& TheEngine() {
  static engine::Engine* const instance = [] {
    engine::EngineOptions options;
    options.limits.device_bytes = 4 << 20;
    options.limits.request_seconds = 0.02;
    options.limits.benchmark_runs = 3;
    options.limits.watchdog_seconds = 0;  // libFuzzer has its own.
    return (*engine::Engine::Create(MakeCpuDevice(), Registry::Global(), options)).release();
  }();
  return *instance;
}

template <typename T, typename Submit>
Result<T> Await(const Submit& submit) {
  const auto answer = std::make_shared<std::promise<Result<T>>>();
  std::future<Result<T>> future = answer->get_future();
  KS_RETURN_IF_ERROR(submit([answer](Result<T> result) { answer->set_value(std::move(result)); }));
  return future.get();
}

// Handles cannot be guessed, so a handle of one digit N stands for a new f32[2,N].
template <typename StepOrCall>
Status MakeResidentInputs(const engine::Caller& caller, StepOrCall& step) {
  for (auto& [name, input] : step.inputs) {
    auto* resident = std::get_if<engine::ResidentInput>(&input);
    if (resident == nullptr || resident->handle.size() != 1) continue;
    const TensorSpec spec = {DType::kF32, {2, resident->handle[0] & 15}};
    KS_ASSIGN_OR_RETURN(const engine::TensorInfo made,
                        Await<engine::TensorInfo>([&](const auto& done) {
                          return TheEngine().CreateTensor(caller, spec, true, done);
                        }));
    resident->handle = made.handle;
  }
  return {};
}

Status RunSteps(const engine::Caller& caller, engine::RunRequest run) {
  for (engine::Step& step : run.steps) KS_RETURN_IF_ERROR(MakeResidentInputs(caller, step));
  KS_ASSIGN_OR_RETURN(const engine::RunResult result,
                      Await<engine::RunResult>([&](const auto& done) {
                        return TheEngine().Run(caller, std::move(run), done);
                      }));
  v1::RunResponse response;
  rpc::ToProto(result, response);
  return {};
}

Status Run(const engine::Caller& caller, const grpc::ByteBuffer& message) {
  v1::RunRequest request;
  KS_ASSIGN_OR_RETURN(auto payloads, wire::Decode(message, request));
  KS_ASSIGN_OR_RETURN(auto run, rpc::ToEngine(request, std::move(payloads), message.Length(),
                                              TheEngine().limits()));
  return RunSteps(caller, std::move(run));
}

Status RunLoop(const engine::Caller& caller, const engine::RunRequest& run, const v1::Loop& asked) {
  constexpr uint64_t kMostRounds = 4;
  KS_ASSIGN_OR_RETURN(const auto loop, TheEngine().PlanLoop(caller, run, rpc::ToEngine(asked)));
  loop->AllowRoundsBelow(kMostRounds);
  const auto advance = [&](const auto& done) {
    return TheEngine().Advance(loop, [](const auto& /*round*/) {}, done);
  };
  while (loop->may_advance()) KS_RETURN_IF_ERROR(Await<uint64_t>(advance).status());
  return {};
}

// The same bytes are read as a CreateProgramRequest, and then as a RunRequest for its call.
Status CallProgram(const engine::Caller& caller, const grpc::ByteBuffer& message) {
  const engine::Limits& limits = TheEngine().limits();
  v1::CreateProgramRequest creation;
  KS_ASSIGN_OR_RETURN(const auto payloads, wire::Decode(message, creation));
  KS_ASSIGN_OR_RETURN(auto program, rpc::ToEngine(creation, payloads, message.Length(), limits));
  for (engine::Step& step : program.steps) KS_RETURN_IF_ERROR(MakeResidentInputs(caller, step));
  KS_ASSIGN_OR_RETURN(const auto info, Await<engine::ProgramInfo>([&](const auto& done) {
                        return TheEngine().CreateProgram(caller, std::move(program), done);
                      }));
  v1::RunRequest request;
  KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
  request.clear_steps();
  request.mutable_call()->set_program(info.handle);
  KS_ASSIGN_OR_RETURN(auto run, rpc::ToEngine(request, payloads, message.Length(), limits));
  if (run.call) KS_RETURN_IF_ERROR(MakeResidentInputs(caller, *run.call));
  if (request.call().has_loop()) return RunLoop(caller, run, request.call().loop());
  KS_RETURN_IF_ERROR(RunSteps(caller, run));
  return RunSteps(caller, run);  // With the plan that is now kept.
}

Status Benchmark(const engine::Caller& caller, const grpc::ByteBuffer& message) {
  v1::BenchmarkRequest request;
  KS_ASSIGN_OR_RETURN(auto payloads, wire::Decode(message, request));
  KS_ASSIGN_OR_RETURN(auto benchmark,
                      rpc::ToEngine(request, std::move(payloads), message.Length()));
  KS_RETURN_IF_ERROR(MakeResidentInputs(caller, benchmark.step));
  const auto submit = [&](const auto& done) {
    return TheEngine().Benchmark(caller, std::move(benchmark), done);
  };
  return Await<engine::BenchmarkResult>(submit).status();
}

Status Infer(engine::Caller caller, const grpc::ByteBuffer& message) {
  inference::ModelInferRequest request;
  KS_ASSIGN_OR_RETURN(auto raw,
                      wire::Decode(message, request, wire::kMaxFieldBytes,
                                   inference::ModelInferRequest::kRawInputContentsFieldNumber));
  KS_ASSIGN_OR_RETURN(const rpc::kserve::Model model,
                      rpc::kserve::FindModel(Registry::Global(), {}, request.model_name(),
                                             request.model_version()));
  KS_ASSIGN_OR_RETURN(auto inference, rpc::kserve::Translate(request, std::move(raw), model,
                                                             TheEngine().store(), caller));
  return RunSteps(caller, std::move(inference.run));
}

std::string Seed(Method method, const google::protobuf::MessageLite& message) {
  return static_cast<char>(method) + message.SerializeAsString();
}

void AddSeeds(const OpCase& call, std::vector<std::string>& seeds) {
  v1::RunRequest run;
  v1::BenchmarkRequest benchmark;
  inference::ModelInferRequest infer;
  v1::Step& step = *run.add_steps();
  step.set_op(call.op->name);
  benchmark.set_op(call.op->name);
  infer.set_model_name(call.op->name);
  *step.mutable_attrs() = *benchmark.mutable_attrs() = wire::ToProto(call.test.attrs);
  for (const auto& [name, value] : call.test.attrs) {
    const auto* text = std::get_if<std::string>(&value);
    (*infer.mutable_parameters())[name].set_string_param(text ? *text : AttrToString(value));
  }
  benchmark.set_samples(1);
  benchmark.set_warmups(0);
  benchmark.set_warm_cache(true);
  for (const auto& [name, tensor] : MakeInputs(call.test)) {
    const TensorSpec& spec = tensor.spec();
    const std::string bytes(reinterpret_cast<const char*>(tensor.data()), spec.bytes());
    v1::InlineTensor& sent = *(*step.mutable_inputs())[name].mutable_tensor();
    *sent.mutable_spec() = wire::ToProto(spec);
    sent.set_payload(run.payloads_size());
    run.add_payloads(bytes);
    *(*benchmark.mutable_inputs())[name].mutable_random()->mutable_spec() = sent.spec();
    inference::InferTensor& input = *infer.add_inputs();
    input.set_name(name);
    input.set_datatype(std::string(rpc::kserve::DatatypeOf(spec.dtype).name));
    input.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
    infer.add_raw_input_contents(bytes);
  }
  seeds.push_back(Seed(Method::kRun, run));
  seeds.push_back(Seed(Method::kBenchmark, benchmark));
  seeds.push_back(Seed(Method::kInfer, infer));
}

// What the operators' cases leave out: handles, chained steps, deliveries and typed contents.
std::vector<std::string> ProtocolSeeds() {
  v1::RunRequest run;
  for (int i = 0; i < 3; ++i) {
    v1::Step& step = *run.add_steps();
    step.set_op("add");
    step.set_kernel("cpu");
    auto& inputs = *step.mutable_inputs();
    inputs["a"].set_handle("3");
    inputs["b"].set_handle("1");
    if (i > 0) inputs["b"].mutable_from_step()->set_step(i - 1);
    step.add_outputs()->set_delivery(static_cast<v1::Delivery>(i));
  }
  inference::ModelInferRequest infer;
  infer.set_model_name("add_f32");
  inference::InferTensor& a = *infer.add_inputs();
  a.set_name("a");
  a.set_datatype("FP32");
  a.add_shape(1);
  a.mutable_contents()->add_fp32_contents(1);
  auto& parameters = *infer.mutable_parameters();
  parameters["resident.b"].set_string_param("2");
  parameters["keep.out"].set_bool_param(true);
  parameters["release.b"].set_bool_param(true);
  parameters["timeout"].set_int64_param(60'000'000);
  return {Seed(Method::kRun, run), Seed(Method::kInfer, infer)};
}

// A change in place, a view and a constant, called once and in a loop.
std::vector<std::string> ProgramSeeds() {
  v1::CreateProgramRequest program;
  v1::RunRequest call;
  Require(google::protobuf::TextFormat::ParseFromString(R"(
      steps { op: "sgd_step" attrs { key: "lr" value { float_value: 1 } }
              inputs { key: "param" value { handle: "1" } }
              inputs { key: "grad" value { program_input: "x" } } }
      steps { op: "slice" label: "view" inputs { key: "x" value { program_input: "x" } } }
      steps { op: "add" inputs { key: "a" value { from_step { step: 1 } } }
              inputs { key: "b" value { tensor { spec { dtype: F32 } } } } }
      steps { op: "less" inputs { key: "a" value { from_step { step: 1 } } }
              inputs { key: "b" value { from_step { step: 2 } } } }
      outputs { name: "y" from_step { step: 2 } }
      outputs { name: "done" from_step { step: 3 } }
      payloads: "\0\0\0\0")",
                                                        &program),
          "a seed is malformed");
  (*call.mutable_call()->mutable_inputs())["x"].set_handle("1");
  const std::string once = Seed(Method::kProgram, program) + call.SerializeAsString();
  v1::Loop& loop = *call.mutable_call()->mutable_loop();
  loop.set_rounds(3);
  loop.set_stop("done");
  (*loop.mutable_carry())["x"] = "y";
  return {once, Seed(Method::kProgram, program) + call.SerializeAsString()};
}

}  // namespace

void Fuzz(std::string_view input) {
  if (input.empty()) return;
  const auto method = static_cast<Method>(static_cast<uint8_t>(input[0]) % kMethods);
  const grpc::Slice slice(input.data() + 1, input.size() - 1);
  const grpc::ByteBuffer message(&slice, 1);

  engine::TensorStore& store = TheEngine().store();
  const std::string session = store.OpenSession(0)->name;
  const engine::Caller caller = {.session = *store.FindSession(session)};
  RequirePlainAnswer(method == Method::kRun         ? Run(caller, message)
                     : method == Method::kBenchmark ? Benchmark(caller, message)
                     : method == Method::kProgram   ? CallProgram(caller, message)
                                                    : Infer(caller, message));
  Require(store.CloseSession(session).ok() && TheEngine().health().ok(), "the engine is harmed");
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds = ProtocolSeeds();
  std::ranges::move(ProgramSeeds(), std::back_inserter(seeds));
  for (const OpCase& call : SmallestCases(4)) {
    if (InputBytes(call.test) <= 1 << 14) AddSeeds(call, seeds);
  }
  return seeds;
}

}  // namespace kernelserve::fuzz
