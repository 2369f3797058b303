#include <absl/strings/escaping.h>

#include <algorithm>
#include <vector>

#include "cli/report.h"
#include "cli/text.h"
#include "kernels/core/names.h"

namespace kernelserve::cli {
namespace {

std::string Section(std::string_view title, const std::vector<Row>& rows) {
  return rows.empty() ? "" : StrCat('\n', title, ":\n", Table(rows, "  "));
}

std::string Moved(std::string_view verb, int64_t bytes, double us) {
  if (bytes == 0) return "";
  return StrCat(", ", verb, " ", Size(bytes), " at ", Digits(static_cast<double>(bytes) / us / 1e3),
                " GB/s");
}

std::string FirstValues(const client::Tensor& tensor) {
  const std::vector<Element> elements = FirstElements(tensor);
  std::string text;
  for (const Element& element : elements) {
    text += ' ' + std::visit([](auto value) { return Exact(value); }, element);
  }
  return tensor.spec().elements() > std::ssize(elements) ? text + " ..." : text;
}

std::string KernelAndTime(const client::StepResult& step, const std::string& device) {
  return StrCat(Where(step.kernel, step.config, device), ": ", Time(step.kernel_us), ", ",
                Rates(step.tflops, step.gbps));
}

Row ProgramRow(const client::RunResult& result) {
  return {"program", StrCat(absl::Utf8SafeCHexEscape(result.last().op), " on ", result.device, ": ",
                            Time(result.timing.kernel_us), result.replayed ? ", as a graph" : "")};
}

std::string AttrKind(const client::AttrSchema& attr) {
  std::string kind = attr.choices.empty() ? attr.type : JoinNames(attr.choices);
  if (attr.default_value) kind += StrCat("; default ", AttrToString(*attr.default_value));
  return kind;
}

}  // namespace

std::string RunText(const client::RunResult& result, const std::string& file) {
  const client::StepResult& step = result.last();
  const client::Timing& timing = result.timing;
  const client::Transfer& transfer = result.transfer;
  std::vector<Row> rows = {
      result.program ? ProgramRow(result) : Row{"kernel", KernelAndTime(step, result.device)},
      {"server", StrCat(Time(timing.total_us), ": queue ", Time(timing.queue_us), ", upload ",
                        Time(timing.upload_us), ", download ", Time(timing.download_us),
                        timing.overlapped ? " (other work shared the device)" : "")},
      {"client",
       StrCat(Time(transfer.total_us), Moved("sent", transfer.upload_bytes, transfer.upload_us),
              Moved("received", transfer.download_bytes, transfer.download_us))}};
  for (size_t i = 0; result.program && i < result.steps.size(); ++i) {
    const std::string label = absl::Utf8SafeCHexEscape(result.steps[i].label);
    rows.push_back({StrCat("step ", i), StrCat(label, label.empty() ? "" : ": ",
                                               KernelAndTime(result.steps[i], result.device))});
  }
  if (step.candidates_timed > 0) {
    rows.push_back({"tuned", StrCat("the fastest of ", step.candidates_timed, " candidates")});
  }
  for (const client::LaunchTime& launch : step.launches) {
    rows.push_back({"launch", StrCat(launch.name, ": ", Time(launch.us))});
  }
  uint64_t all_ticks = 0;
  for (const client::SectionTicks& section : step.sections) all_ticks += section.ticks;
  for (const auto& [name, ticks] : step.sections) {
    const uint64_t percent = (100 * ticks + all_ticks / 2) / std::max<uint64_t>(all_ticks, 1);
    rows.push_back({"section", StrCat(name, ": ", percent, "%, ", ticks, " ticks")});
  }
  for (const auto& [name, tensor] : step.outputs) {
    rows.push_back({absl::Utf8SafeCHexEscape(name), StrCat(tensor.spec(), FirstValues(tensor))});
  }
  rows.push_back({"saved", file.empty() ? "nothing; give --out FILE" : Quote(file)});
  return Table(rows);
}

std::string OpsText(std::span<const client::OpSchema> ops) {
  std::vector<Row> rows = {{"OPERATOR", "KERNELS", "DESCRIPTION"}};
  for (const client::OpSchema& op : ops) {
    rows.push_back({op.name, JoinNames(op.kernels, &client::KernelSchema::name), op.doc});
  }
  return Table(rows);
}

std::string OpText(const client::OpSchema& op) {
  std::vector<Row> inputs;
  inputs.reserve(op.inputs.size());
  for (const client::InputSchema& input : op.inputs) {
    inputs.push_back({input.name, StrCat(input.doc, " (", input.optional ? "optional; " : "",
                                         input.in_place ? "changed in place; " : "",
                                         JoinNames(input.dtypes), ")")});
  }
  std::vector<Row> outputs;
  outputs.reserve(op.outputs.size());
  for (const client::OutputSchema& output : op.outputs) {
    outputs.push_back({output.name, output.doc + (output.on_request ? " (on request)" : "")});
  }
  std::vector<Row> attrs;
  attrs.reserve(op.attrs.size());
  for (const client::AttrSchema& attr : op.attrs) {
    attrs.push_back({attr.name, StrCat(attr.doc, " (", AttrKind(attr), ")")});
  }
  std::vector<Row> kernels;
  for (const client::KernelSchema& kernel : op.kernels) {
    kernels.push_back({kernel.name, kernel.doc});
    if (!kernel.configs.empty()) kernels.push_back({"", "Configs: " + JoinNames(kernel.configs)});
  }
  return StrCat(op.name, ": ", op.doc, '\n', Section("Inputs", inputs), Section("Outputs", outputs),
                Section("Attributes", attrs), Section("Kernels", kernels));
}

std::string ProgramsText(std::span<const client::ProgramInfo> programs) {
  const auto describe = [](const client::ProgramInfo::Input& input) {
    return StrCat(input.name, input.spec ? StrCat(": ", *input.spec) : "",
                  input.in_place ? " (changed in place)" : "", input.batched ? " (batched)" : "");
  };
  std::vector<Row> rows = {{"NAME", "STEPS", "INPUTS", "OUTPUTS"}};
  for (const client::ProgramInfo& program : programs) {
    rows.push_back({program.handle, StrCat(program.steps), JoinNames(program.inputs, describe),
                    JoinNames(program.outputs)});
    for (std::string& cell : rows.back()) cell = absl::Utf8SafeCHexEscape(cell);
  }
  return Table(rows);
}

std::string PreloadedText(std::span<const client::TensorInfo> tensors) {
  std::vector<Row> rows = {{"NAME", "TENSOR", "SIZE"}};
  for (const client::TensorInfo& tensor : tensors) {
    rows.push_back(
        {absl::Utf8SafeCHexEscape(tensor.handle), StrCat(tensor.spec), Size(tensor.spec.bytes())});
  }
  return Table(rows);
}

std::string StatusText(const std::string& server, const client::ServerInfo& info) {
  const client::DeviceDescription& device = info.device;
  const client::Limits& limits = info.limits;
  const client::Usage& usage = info.usage;
  return Table({
      {"server", StrCat(server, ", serving, version ", info.version, ", up ",
                        static_cast<int64_t>(info.uptime_seconds), " s")},
      {"device", StrCat(device.id, ": ", device.name, " (", device.arch, "), ", device.processors,
                        " processors, ", Size(device.memory_bytes))},
      {"caller", StrCat(info.identity.empty() ? "anonymous" : info.identity, "; may ",
                        info.may_share ? "" : "not ", "share memory")},
      {"device memory", StrCat(Size(usage.device_bytes), " of ", Size(limits.device_bytes))},
      {"host memory", StrCat(Size(usage.host_bytes), " of ", Size(limits.host_bytes))},
      {"tensors", StrCat(usage.tensors, " resident, ", Size(usage.resident_bytes))},
      {"programs", StrCat(usage.programs, ", with ", Size(usage.graph_bytes), " for their graphs")},
      {"regions", StrCat(usage.regions, "; up to ", Size(limits.shared_bytes), " may be mapped")},
      {"sessions", StrCat(usage.sessions, " of ", limits.sessions)},
      {"requests", StrCat(usage.running_requests, " running on ", info.streams, " streams, ",
                          usage.queued_requests, " queued")},
      {"request limits", StrCat(limits.steps, " steps, ", limits.request_seconds,
                                " s, messages of ", Size(limits.message_bytes))},
      {"session limits",
       StrCat(limits.session_tensors, " tensors, ", limits.session_programs, " programs, ",
              Size(limits.session_bytes), ", idle for ", limits.session_idle_seconds, " s")},
  });
}

}  // namespace kernelserve::cli
