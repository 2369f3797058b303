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

}  // namespace kernelserve::cli
