#include "client/cli/commands.h"

#include <algorithm>
#include <iostream>

#include "client/cli/arguments.h"
#include "client/cli/report.h"
#include "kernels/core/names.h"
#include "kernelserve/client.h"

namespace kernelserve::cli {
namespace {

using client::Client;
using client::OpSchema;
using client::OutputSchema;
using client::ResidentTensor;

enum class Session : uint8_t { kOwn, kNone };

Result<Client> Connect(const Flags& flags, Session session) {
  client::ClientOptions options;
  if (session == Session::kNone) options.session = client::kDefaultSession;
  // An interrupted command's tensors are freed soon.
  options.session_idle = client::Seconds(20);
  if (flags.timeout_seconds > 0) {
    options.timeout = client::Seconds(flags.timeout_seconds);
    options.connect_timeout = *options.timeout;
  }
  return Client::Connect(flags.server, options);
}

void PrintNotes(const Notes& notes) {
  for (const std::string& note : notes) std::cerr << "note: " << note << '\n';
}

Result<Inputs> LoadAndNote(const Client& client, const OpSchema& op, const Flags& flags) {
  Notes notes;
  Result<Inputs> inputs = LoadInputs(op, flags.inputs, notes,
                                     [&](const std::string& name) { return client.Attach(name); });
  PrintNotes(notes);
  return inputs;
}

Result<std::vector<std::string>> WantedOutputs(const OpSchema& op, const Flags& flags) {
  for (const std::string& name : flags.extra_outputs) {
    if (std::ranges::count(op.outputs, name, &OutputSchema::name) > 0) continue;
    return InvalidArgument(op.name, " has no output ", Quote(name), "; it has ",
                           JoinNames(op.outputs, &OutputSchema::name));
  }
  std::vector<std::string> outputs;
  for (const OutputSchema& output : op.outputs) {
    if (!output.on_request || std::ranges::count(flags.extra_outputs, output.name) > 0) {
      outputs.push_back(output.name);
    }
  }
  return outputs;
}

// Inputs that the operator changes in place come back among the outputs, under their own names.
Result<client::RunResult> RunOnce(const Client& client, const OpSchema& op, client::Step step,
                                  const NamedTensors& tensors) {
  client::ByName<ResidentTensor> changed;
  for (const client::InputSchema& input : op.inputs) {
    const auto tensor = tensors.find(input.name);
    if (tensor == tensors.end()) continue;
    if (input.in_place) {
      KS_ASSIGN_OR_RETURN(const ResidentTensor resident, client.Put(tensor->second));
      changed.emplace(input.name, resident);
      step.inputs.emplace(input.name, resident);
    } else {
      step.inputs.emplace(input.name, tensor->second);
    }
  }
  KS_ASSIGN_OR_RETURN(client::RunResult result, client.Run(step));
  for (const auto& [name, resident] : changed) {
    KS_ASSIGN_OR_RETURN(result.steps[0].outputs[name], client.Get(resident));
  }
  return result;
}

}  // namespace

Status RunCommand(const Flags& flags) {
  client::Step step = {.op = flags.op, .kernel = flags.kernel};
  KS_ASSIGN_OR_RETURN(step.attrs, ParseAttrs(flags.attrs));
  KS_ASSIGN_OR_RETURN(const Client client, Connect(flags, Session::kOwn));
  KS_ASSIGN_OR_RETURN(const OpSchema op, client.GetOp(flags.op));
  KS_ASSIGN_OR_RETURN(step.outputs, WantedOutputs(op, flags));
  if (!flags.out.empty()) {
    const size_t in_place = std::ranges::count(op.inputs, true, &client::InputSchema::in_place);
    KS_RETURN_IF_ERROR(CheckOutputPath(flags.out, step.outputs.size() + in_place));
  }
  KS_ASSIGN_OR_RETURN(const Inputs inputs, LoadAndNote(client, op, flags));
  if (!inputs.random.empty()) {
    return InvalidArgument("input ", Quote(inputs.random.begin()->first),
                           " is a spec, which only `bench` takes; give a file or values");
  }
  step.inputs.insert(inputs.preloaded.begin(), inputs.preloaded.end());

  KS_ASSIGN_OR_RETURN(const client::RunResult result,
                      RunOnce(client, op, std::move(step), inputs.tensors));
  if (!flags.out.empty()) {
    Notes notes;
    KS_RETURN_IF_ERROR(WriteTensors(flags.out, result.steps[0].outputs, notes));
    PrintNotes(notes);
  }
  std::cout << (flags.json ? RunJson(result, flags.out) : RunText(result, flags.out));
  return {};
}

Status BenchCommand(const Flags& flags) {
  client::BenchmarkRequest request = {.op = flags.op,
                                      .kernel = flags.kernel,
                                      .warmups = flags.warmups,
                                      .samples = flags.samples,
                                      .warm_cache = flags.warm_cache,
                                      .seed = flags.seed};
  KS_ASSIGN_OR_RETURN(request.attrs, ParseAttrs(flags.attrs));
  KS_ASSIGN_OR_RETURN(const Client client, Connect(flags, Session::kOwn));
  KS_ASSIGN_OR_RETURN(const OpSchema op, client.GetOp(flags.op));
  KS_ASSIGN_OR_RETURN(request.outputs, WantedOutputs(op, flags));
  KS_ASSIGN_OR_RETURN(const Inputs inputs, LoadAndNote(client, op, flags));
  request.inputs.insert(inputs.tensors.begin(), inputs.tensors.end());
  request.inputs.insert(inputs.random.begin(), inputs.random.end());
  request.inputs.insert(inputs.preloaded.begin(), inputs.preloaded.end());

  KS_ASSIGN_OR_RETURN(const client::BenchmarkResult result, client.Benchmark(request));
  std::cout << (flags.json ? BenchJson(op.name, result) : BenchText(result));
  return {};
}

Status OpsCommand(const Flags& flags) {
  KS_ASSIGN_OR_RETURN(const Client client, Connect(flags, Session::kNone));
  if (flags.op.empty()) {
    KS_ASSIGN_OR_RETURN(const std::vector<OpSchema> ops, client.ListOps());
    std::cout << (flags.json ? OpsJson(ops) : OpsText(ops));
  } else {
    KS_ASSIGN_OR_RETURN(const OpSchema op, client.GetOp(flags.op));
    std::cout << (flags.json ? OpsJson({&op, 1}) : OpText(op));
  }
  return {};
}

Status HealthCommand(const Flags& flags) {
  KS_ASSIGN_OR_RETURN(const Client client, Connect(flags, Session::kNone));
  KS_RETURN_IF_ERROR(client.CheckHealth());
  std::cout << (flags.json ? "{\"serving\": true}\n" : "serving\n");
  return {};
}

Status StatusCommand(const Flags& flags) {
  KS_ASSIGN_OR_RETURN(const Client client, Connect(flags, Session::kNone));
  KS_RETURN_IF_ERROR(client.CheckHealth());
  KS_ASSIGN_OR_RETURN(const client::ServerInfo info, client.GetServerInfo());
  std::cout << (flags.json ? StatusJson(flags.server, info) : StatusText(flags.server, info));
  return {};
}

}  // namespace kernelserve::cli
