#include "cli/commands.h"

#include <algorithm>
#include <iostream>

#include "cli/arguments.h"
#include "cli/calls.h"
#include "cli/report.h"

namespace kernelserve::cli {

using client::Client;
using client::OpSchema;

namespace {

// A probe reports how things stand now, so it neither retries nor waits for ever.
Flags ForProbing(Flags flags) {
  constexpr double kDefaultSeconds = 5;
  flags.connection.retries = 0;
  if (flags.timeout_seconds == 0) flags.timeout_seconds = kDefaultSeconds;
  flags.connection.connect_timeout = client::Seconds(flags.timeout_seconds);
  return flags;
}

}  // namespace

Status RunCommand(const Flags& flags) {
  client::Step step = {.op = flags.op, .kernel = flags.kernel, .space = flags.space};
  KS_ASSIGN_OR_RETURN(step.attrs, ParseAttrs(flags.attrs));
  KS_ASSIGN_OR_RETURN(const Client client, Connect(flags, Session::kOwn));
  KS_ASSIGN_OR_RETURN(const std::optional<client::Program> program, FindProgram(client, flags));
  if (program && !(flags.attrs.empty() && flags.kernel.empty() && flags.space != "full" &&
                   flags.extra_outputs.empty())) {
    return InvalidArgument("the steps of ", Quote(flags.op), " are fixed, so it takes no --attr, ",
                           "--kernel, --space or --extra-output");
  }
  KS_ASSIGN_OR_RETURN(const OpSchema op,
                      program ? SchemaOf(program->info()) : client.GetOp(flags.op));
  KS_ASSIGN_OR_RETURN(step.outputs, WantedOutputs(op, flags));
  if (!flags.out.empty()) {
    const size_t in_place = std::ranges::count(op.inputs, true, &client::InputSchema::in_place);
    KS_RETURN_IF_ERROR(CheckOutputPath(flags.out, step.outputs.size() + in_place));
  }
  Notes noted;
  KS_ASSIGN_OR_RETURN(const Inputs inputs, LoadAndNote(client, op, flags, noted));
  if (!inputs.random.empty()) {
    return InvalidArgument("input ", Quote(inputs.random.begin()->first),
                           " is a spec, which only `bench` takes; give a file or values");
  }
  step.inputs.insert(inputs.preloaded.begin(), inputs.preloaded.end());

  KS_ASSIGN_OR_RETURN(const client::RunResult result,
                      program
                          ? CallOnce(client, {*program, step.inputs}, inputs.tensors, flags.call)
                          : RunOnce(client, op, std::move(step), inputs.tensors, flags.call));
  if (!flags.out.empty()) {
    Notes notes;
    KS_RETURN_IF_ERROR(WriteTensors(flags.out, result.last().outputs, notes));
    PrintNotes(notes, noted);
  }
  std::cout << (flags.json ? RunJson(result, flags.out) : RunText(result, flags.out));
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

Status ModelsCommand(const Flags& flags) {
  KS_ASSIGN_OR_RETURN(const Client client, Connect(flags, Session::kNone));
  KS_ASSIGN_OR_RETURN(const std::vector<client::ProgramInfo> models, client.ListModels());
  std::cout << (flags.json ? ProgramsJson("models", models) : ProgramsText(models));
  return {};
}

Status ProgramsCommand(const Flags& flags) {
  KS_ASSIGN_OR_RETURN(const Client client, Connect(flags, Session::kNone));
  KS_ASSIGN_OR_RETURN(const std::vector<client::ProgramInfo> programs, client.ListPrograms());
  std::cout << (flags.json ? ProgramsJson("programs", programs) : ProgramsText(programs));
  return {};
}

Status PreloadedCommand(const Flags& flags) {
  KS_ASSIGN_OR_RETURN(const Client client, Connect(flags, Session::kNone));
  KS_ASSIGN_OR_RETURN(std::vector<client::TensorInfo> tensors, client.ListPreloaded());
  std::erase_if(tensors, [&](const client::TensorInfo& tensor) {
    return !tensor.handle.starts_with(flags.inputs.prefix);
  });
  std::cout << (flags.json ? PreloadedJson(tensors) : PreloadedText(tensors));
  return {};
}

Status HealthCommand(const Flags& flags) {
  KS_RETURN_IF_ERROR(Client::Probe(flags.server, ForProbing(flags).connection));
  std::cout << (flags.json ? "{\"serving\": true}\n" : "serving\n");
  return {};
}

Status StatusCommand(const Flags& flags) {
  KS_RETURN_IF_ERROR(Client::Probe(flags.server, ForProbing(flags).connection));
  KS_ASSIGN_OR_RETURN(const Client client, Connect(ForProbing(flags), Session::kNone));
  KS_ASSIGN_OR_RETURN(const client::ServerInfo info, client.GetServerInfo());
  std::cout << (flags.json ? StatusJson(flags.server, info) : StatusText(flags.server, info));
  return {};
}

}  // namespace kernelserve::cli
