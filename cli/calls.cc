#include "cli/calls.h"

#include <algorithm>
#include <iostream>

#include "kernels/core/names.h"

namespace kernelserve::cli {

using client::Client;
using client::OpSchema;
using client::OutputSchema;
using client::ResidentTensor;

Result<Client> Connect(const Flags& flags, Session session) {
  client::ClientOptions options = flags.connection;
  if (session == Session::kNone) options.session = client::kDefaultSession;
  if (!flags.session.empty()) options.session = flags.session;
  // An interrupted command's tensors are freed soon.
  options.session_idle = client::Seconds(20);
  if (flags.timeout_seconds > 0) {
    options.timeout = client::Seconds(flags.timeout_seconds);
    options.connect_timeout = *options.timeout;
  }
  return Client::Connect(flags.server, options);
}

void PrintNotes(const Notes& notes, Notes& noted) {
  for (const std::string& note : notes) {
    if (noted.insert(note).second) std::cerr << "note: " << note << '\n';
  }
}

Result<Inputs> LoadAndNote(const Client& client, const OpSchema& op, const Flags& flags,
                           Notes& noted) {
  Notes notes;
  Result<Inputs> inputs = LoadInputs(op, flags.inputs, notes,
                                     [&](const std::string& name) { return client.Attach(name); });
  PrintNotes(notes, noted);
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

Result<client::RunResult> RunOnce(const Client& client, const OpSchema& op, client::Step step,
                                  const NamedTensors& tensors, const client::CallOptions& options) {
  // The same request copies out what the operator changes. A server that is shutting down delivers
  // a request's outputs, but would refuse a separate download.
  std::vector<client::Step> steps = {std::move(step)};
  std::vector<std::string> changed;
  for (const client::InputSchema& input : op.inputs) {
    const auto tensor = tensors.find(input.name);
    if (tensor == tensors.end()) continue;
    if (!input.in_place) {
      steps[0].inputs.emplace(input.name, tensor->second);
      continue;
    }
    KS_ASSIGN_OR_RETURN(const ResidentTensor resident, client.Put(tensor->second));
    steps[0].inputs.emplace(input.name, resident);
    steps.push_back({.op = "copy", .inputs = {{"x", resident}}, .outputs = {"out"}});
    changed.push_back(input.name);
  }
  KS_ASSIGN_OR_RETURN(client::RunResult result, client.Run(steps, options));
  for (size_t i = 0; i < changed.size(); ++i) {
    result.steps[0].outputs[changed[i]] = result.steps[i + 1].outputs.at("out");
  }
  result.steps.resize(1);
  result.timing.kernel_us = result.steps[0].kernel_us;
  return result;
}

Result<std::optional<client::Program>> FindProgram(const Client& client, const Flags& flags) {
  // Asking for the name itself would put an error in the server's log for every operator's run.
  KS_ASSIGN_OR_RETURN(std::vector<client::ProgramInfo> known, client.ListModels());
  if (!flags.session.empty()) {
    KS_ASSIGN_OR_RETURN(const std::vector<client::ProgramInfo> programs, client.ListPrograms());
    known.insert(known.end(), programs.begin(), programs.end());
  }
  if (std::ranges::count(known, flags.op, &client::ProgramInfo::handle) > 0) {
    KS_ASSIGN_OR_RETURN(client::Program program, client.GetModel(flags.op));
    return std::optional(std::move(program));
  }
  if (!known.empty() && client.GetOp(flags.op).status().code() == StatusCode::kInvalidArgument) {
    const auto quoted = [](const client::ProgramInfo& info) { return Quote(info.handle); };
    return InvalidArgument("the server has no operator or model ", Quote(flags.op),
                           "; its models are: ", JoinNames(known, quoted));
  }
  return std::optional<client::Program>();  // A Result would take nullopt for no value at all.
}

OpSchema SchemaOf(const client::ProgramInfo& program) {
  OpSchema schema = {.name = program.handle};
  for (const auto& [name, in_place, spec, batched] : program.inputs) {
    std::vector dtypes(kAllDTypes.begin(), kAllDTypes.end());
    if (spec) dtypes = {spec->dtype};
    schema.inputs.push_back({.name = name, .dtypes = dtypes, .in_place = in_place});
  }
  for (const std::string& name : program.outputs) schema.outputs.push_back({name});
  return schema;
}

Result<client::RunResult> CallOnce(const Client& client, client::ProgramCall call,
                                   const NamedTensors& tensors,
                                   const client::CallOptions& options) {
  client::ByName<ResidentTensor> changed;
  for (const client::ProgramInfo::Input& input : call.program.info().inputs) {
    const auto tensor = tensors.find(input.name);
    if (tensor == tensors.end()) continue;
    if (!input.in_place) {
      call.inputs.emplace(input.name, tensor->second);
      continue;
    }
    KS_ASSIGN_OR_RETURN(const ResidentTensor resident, client.Put(tensor->second));
    call.inputs.emplace(input.name, resident);
    changed.emplace(input.name, resident);
  }
  KS_ASSIGN_OR_RETURN(client::RunResult result, client.Run(call, options));
  client::StepResult whole = result.last();
  whole.op = call.program.info().handle;
  for (const auto& [name, resident] : changed) {
    // An output keeps its name.
    const std::string saved = whole.outputs.contains(name) ? "input." + name : name;
    KS_ASSIGN_OR_RETURN(whole.outputs[saved], client.Get(resident));
  }
  result.program = std::move(whole);
  return result;
}

}  // namespace kernelserve::cli
