#include <nlohmann/json.hpp>

#include "cli/bench/results.h"
#include "cli/report.h"
#include "cli/text.h"

// These are reported under their fields' own names.
namespace kernelserve::client {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OutputSchema, name, doc, on_request)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KernelSchema, name, doc, configs)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LaunchTime, name, us)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SectionTicks, name, ticks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Timing, queue_us, upload_us, kernel_us, download_us, total_us,
                                   overlapped, batch_calls, batch_rows)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Transfer, upload_bytes, upload_us, download_bytes, download_us,
                                   total_us)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeviceDescription, id, name, arch, uuid, processors,
                                   memory_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Limits, message_bytes, device_bytes, host_bytes, session_bytes,
                                   shared_bytes, session_regions, session_programs, session_tensors,
                                   sessions, steps, rank, request_seconds, session_idle_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Usage, device_bytes, resident_bytes, host_bytes, tensors,
                                   regions, programs, graph_bytes, sessions, queued_requests,
                                   running_requests)
}  // namespace kernelserve::client

namespace kernelserve::cli {
namespace {

using Json = nlohmann::json;

// A file's name need not be UTF-8.
std::string Dump(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

Json ToJson(const client::InputSchema& input) {
  Json dtypes = Json::array();
  for (const DType dtype : input.dtypes) dtypes.push_back(DTypeName(dtype));
  return {{"name", input.name},
          {"doc", input.doc},
          {"dtypes", dtypes},
          {"optional", input.optional},
          {"in_place", input.in_place}};
}

Json ToJson(const client::AttrSchema& attr) {
  const auto to_json = [](const auto& value) { return Json(value); };
  return {{"name", attr.name},
          {"doc", attr.doc},
          {"type", attr.type},
          {"default", attr.default_value ? std::visit(to_json, *attr.default_value) : Json()},
          {"choices", attr.choices}};
}

Json ToJson(const TensorSpec& spec) {
  return {{"dtype", DTypeName(spec.dtype)}, {"shape", spec.shape}};
}

Json ToJson(const Element& element) {
  return std::visit([](auto value) { return Json(value); }, element);
}

Json ToJson(const client::ProgramInfo::Input& input) {
  Json json = {{"name", input.name}, {"in_place", input.in_place}};
  if (input.batched) json["batched"] = true;
  if (input.spec) json.update(ToJson(*input.spec));
  return json;
}

Json ToJson(const client::StepResult& step) {
  return {{"op", step.op},
          {"kernel", step.kernel},
          {"config", step.config},
          {"tflops", step.tflops},
          {"gbps", step.gbps},
          {"launches", step.launches},
          {"sections", step.sections},
          {"candidates_timed", step.candidates_timed}};
}

template <typename Item>
Json ToJson(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(ToJson(item));
  return list;
}

Json ToJson(const Roofline& roofline) {
  return {{"f32_tflops", roofline.f32_flops.per_second / 1e12},
          {"bf16_tflops", roofline.bf16_flops.per_second / 1e12},
          {"gbps", roofline.bytes.per_second / 1e9}};
}

Json ToJson(const Measurement& one) {
  Json json = {{"variant", one.variant}, {"result", one.outcome_name()}, {"message", one.message}};
  if (const auto& timing = one.timing) {
    json.update({{"kernel", timing->kernel},
                 {"config", timing->config},
                 {"samples_us", timing->samples_us},
                 {"median_us", timing->median_us},
                 {"tflops", timing->tflops},
                 {"gbps", timing->gbps},
                 {"flops", timing->flops},
                 {"bytes", timing->bytes},
                 {"workspace_bytes", timing->workspace_bytes}});
  }
  if (one.roof) {
    json.update({{"roofline_share", one.share()},
                 {"bound", one.roof->bound()},
                 {"floor_us", one.roof->floor_us},
                 {"below_floor", one.below_floor()}});
  }
  return json;
}

}  // namespace

std::string RunJson(const client::RunResult& result, const std::string& file) {
  Json outputs = Json::object();
  for (const auto& [name, tensor] : result.last().outputs) {
    outputs[name] = ToJson(tensor.spec());
    outputs[name]["first_values"] = ToJson(FirstElements(tensor));
  }
  Json json = {{"device", result.device},
               {"timing", result.timing},
               {"transfer", result.transfer},
               {"outputs", outputs},
               {"file", file.empty() ? Json() : Json(file)}};
  if (!result.program) {
    json.update(ToJson(result.last()));
    return Dump(json);
  }
  json.update(
      {{"program", result.last().op}, {"replayed", result.replayed}, {"steps", Json::array()}});
  for (const client::StepResult& step : result.steps) {
    json["steps"]
        .emplace_back(ToJson(step))
        .update({{"label", step.label}, {"kernel_us", step.kernel_us}});
  }
  return Dump(json);
}

std::string BenchJson(const BenchResults& results) {
  Json json = {{"op", results.op},
               {"device", results.device.id},
               {"device_name", results.device.name},
               {"peaks", results.roofline ? ToJson(*results.roofline) : Json()}};
  if (!results.is_sweep) {
    json.update(ToJson(results.measurements[0]));
    return Dump(json);
  }
  for (const Measurement& one : results.measurements) {
    Json& row = json["results"].emplace_back(ToJson(one));
    row["point"] = Json::object();
    for (size_t i = 0; i < results.sweep.names.size(); ++i) {
      row["point"][results.sweep.names[i]] = results.sweep.points[one.point][i];
    }
  }
  return Dump(json);
}

std::string OpsJson(std::span<const client::OpSchema> ops) {
  Json list = Json::array();
  for (const client::OpSchema& op : ops) {
    list.push_back({{"name", op.name},
                    {"doc", op.doc},
                    {"inputs", ToJson(op.inputs)},
                    {"outputs", op.outputs},
                    {"attrs", ToJson(op.attrs)},
                    {"kernels", op.kernels}});
  }
  return Dump({{"ops", list}});
}

std::string ProgramsJson(const std::string& key, std::span<const client::ProgramInfo> programs) {
  Json list = Json::array();
  for (const client::ProgramInfo& program : programs) {
    list.push_back({{"name", program.handle},
                    {"steps", program.steps},
                    {"inputs", ToJson(program.inputs)},
                    {"outputs", program.outputs}});
    if (program.batch_axis) list.back()["batch_axis"] = *program.batch_axis;
  }
  return Dump({{key, list}});
}

std::string PreloadedJson(std::span<const client::TensorInfo> tensors) {
  Json list = Json::array();
  for (const client::TensorInfo& tensor : tensors) {
    list.emplace_back(ToJson(tensor.spec))["name"] = tensor.handle;
  }
  return Dump({{"tensors", list}});
}

std::string FailureJson(const Status& error) {
  Json json = {{"code", StatusCodeName(error.code())}, {"message", error.message()}};
  if (error.reason() != ErrorReason::kNone) json["reason"] = ErrorReasonName(error.reason());
  return Dump({{"error", json}});
}

std::string StatusJson(const std::string& server, const client::ServerInfo& info) {
  return Dump({{"server", server},
               {"version", info.version},
               {"epoch", info.epoch},
               {"identity", info.identity},
               {"may_share", info.may_share},
               {"uptime_seconds", info.uptime_seconds},
               {"device", info.device},
               {"streams", info.streams},
               {"limits", info.limits},
               {"usage", info.usage}});
}

}  // namespace kernelserve::cli
