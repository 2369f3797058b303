// A C interface through which compare.py runs kernels on PyTorch's tensors, so that ours and the
// peer are timed in one process, on one stream, by one method. Not a public interface.
#include <nlohmann/json.hpp>

#include "kernels/backends/open_device.h"
#include "kernels/core/registry.h"

namespace kernelserve {
namespace {

using Json = nlohmann::json;

// A planned problem, with the addresses that Python gave it.
struct Call {
  Problem problem;
  Plan plan;
  LaunchArgs args;
};

struct State {
  std::unique_ptr<Device> device;
  std::unique_ptr<Stream> stream;
  Memory error_word;
  std::deque<Call> calls;
  std::string reply;
};

State& TheState() {
  static auto* const state = new State;  // Never destroyed: the driver may be gone by then.
  return *state;
}

// NOLINTNEXTLINE(performance-no-int-to-ptr): the addresses come from Python.
void* Address(const Json& number) { return reinterpret_cast<void*>(number.get<uintptr_t>()); }

AttrValue ToAttr(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  return value.get<std::string>();
}

Result<Json> Open(const Json& request) {
  State& state = TheState();
  KS_ASSIGN_OR_RETURN(state.device, OpenDevice(request.at("device").get<std::string>()));
  KS_ASSIGN_OR_RETURN(state.stream, state.device->CreateStream());
  KS_ASSIGN_OR_RETURN(state.error_word, state.device->AllocatePinned(sizeof(ErrorWord)));
  new (state.error_word.get()) ErrorWord;
  return Json{{"stream", reinterpret_cast<uintptr_t>(state.stream->native())},
              {"name", state.device->info().name},
              {"arch", state.device->info().arch}};
}

Result<Json> ListKernels(const Json& request) {
  Json kernels = Json::object();
  const DeviceInfo& device = TheState().device->info();
  for (const Kernel* kernel :
       Registry::Global().Kernels(request.at("op").get<std::string>(), device)) {
    kernels[kernel->name] = kernel->configs;
  }
  return kernels;
}

Result<Json> PlanCall(const Json& request) {
  State& state = TheState();
  KS_ASSIGN_OR_RETURN(const OpDef* op,
                      Registry::Global().FindOp(request.at("op").get<std::string>()));
  NamedSpecs specs;
  for (const auto& [name, input] : request.at("inputs").items()) {
    KS_ASSIGN_OR_RETURN(const DType dtype, ParseDType(input.at("dtype").get<std::string>()));
    specs[name] = {dtype, input.at("shape").get<Shape>()};
  }
  Attrs attrs;
  for (const auto& [name, value] : request.at("attrs").items()) attrs[name] = ToAttr(value);
  KS_ASSIGN_OR_RETURN(
      Problem problem,
      MakeProblem(*op, specs, attrs, request.at("outputs").get<std::vector<std::string>>()));
  KS_ASSIGN_OR_RETURN(PlannedKernel planned,
                      Registry::Global().Select(problem, state.device->info(),
                                                request.at("kernel").get<std::string>(),
                                                request.at("workspace_limit").get<int64_t>()));
  LaunchArgs args = {.stream = state.stream.get(),
                     .error = static_cast<ErrorWord*>(state.error_word.get())};
  for (const auto& [name, input] : request.at("inputs").items()) {
    args.inputs.at(op->InputIndex(name)) = Address(input.at("address"));
  }
  Json outputs = Json::object();
  for (int i = 0; i < std::ssize(op->outputs); ++i) {
    if (!problem.has_output(i)) continue;
    const TensorSpec& spec = problem.output(i);
    outputs[op->outputs[i].name] = {{"dtype", DTypeName(spec.dtype)}, {"shape", spec.shape}};
  }
  const Plan& plan = planned.plan;
  Json reply = {{"call", state.calls.size()},
                {"kernel", planned.kernel->name + (plan.config.empty() ? "" : ":") + plan.config},
                {"outputs", outputs},
                {"workspace_bytes", plan.workspace_bytes},
                {"packed_bytes", plan.packing ? plan.packing->bytes : 0},
                {"flops", problem.cost.flops},
                {"bytes", problem.cost.bytes}};
  state.calls.push_back({std::move(problem), std::move(planned.plan), args});
  return reply;
}

// Takes the buffers that PlanCall asked for, and packs the weights.
Result<Json> Bind(const Json& request) {
  Call& call = TheState().calls.at(request.at("call").get<size_t>());
  for (const auto& [name, address] : request.at("outputs").items()) {
    call.args.outputs.at(call.problem.op->OutputIndex(name)) = Address(address);
  }
  call.args.workspace = Address(request.at("workspace"));
  call.args.packed = Address(request.at("packed"));
  if (call.plan.packing) KS_RETURN_IF_ERROR(call.plan.packing->pack(call.args));
  return Json::object();
}

Result<Json> Finish(const Json& request) {
  const Call& call = TheState().calls.at(request.at("call").get<size_t>());
  KS_RETURN_IF_ERROR(call.args.stream->Synchronize());
  KS_RETURN_IF_ERROR(ErrorWordStatus(call.problem, std::exchange(*call.args.error, {})));
  return Json::object();
}

Result<Json> Dispatch(std::string_view command, const Json& request) {
  if (command == "open") return Open(request);
  if (command == "kernels") return ListKernels(request);
  if (command == "plan") return PlanCall(request);
  if (command == "bind") return Bind(request);
  if (command == "finish") return Finish(request);
  return InvalidArgument("unknown command ", Quote(command));
}

}  // namespace

// JSON in, JSON out, with an "error" key on failure. The reply lives until the next call.
extern "C" const char* KernelserveCommand(const char* command, const char* request) {
  const Result<Json> reply = Dispatch(command, Json::parse(request));
  TheState().reply = (reply.ok() ? *reply : Json{{"error", reply.status().ToString()}}).dump();
  return TheState().reply.c_str();
}

// Apart from the rest, so that no parsing stands between two timed events. Null on success.
extern "C" const char* KernelserveLaunch(size_t index) {
  const Call& call = TheState().calls.at(index);
  const Status status = call.plan.launch(call.args);
  if (status.ok()) return nullptr;
  TheState().reply = status.ToString();
  return TheState().reply.c_str();
}

}  // namespace kernelserve
