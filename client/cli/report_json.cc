#include <nlohmann/json.hpp>

#include "client/cli/report.h"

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

Json ToJson(const client::OutputSchema& output) {
  return {{"name", output.name}, {"doc", output.doc}, {"on_request", output.on_request}};
}

Json ToJson(const client::AttrSchema& attr) {
  const auto to_json = [](const auto& value) { return Json(value); };
  return {{"name", attr.name},
          {"doc", attr.doc},
          {"type", attr.type},
          {"default", attr.default_value ? std::visit(to_json, *attr.default_value) : Json()},
          {"choices", attr.choices}};
}

Json ToJson(const client::KernelSchema& kernel) {
  return {{"name", kernel.name}, {"doc", kernel.doc}, {"configs", kernel.configs}};
}

template <typename Item>
Json ToJson(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(ToJson(item));
  return list;
}

Json ToJson(const client::Timing& timing) {
  return {{"queue_us", timing.queue_us},   {"upload_us", timing.upload_us},
          {"kernel_us", timing.kernel_us}, {"download_us", timing.download_us},
          {"total_us", timing.total_us},   {"overlapped", timing.overlapped}};
}

Json ToJson(const client::Transfer& transfer) {
  return {{"upload_bytes", transfer.upload_bytes},
          {"upload_us", transfer.upload_us},
          {"download_bytes", transfer.download_bytes},
          {"download_us", transfer.download_us},
          {"total_us", transfer.total_us}};
}

Json ToJson(const client::DeviceDescription& device) {
  return {{"id", device.id},
          {"name", device.name},
          {"arch", device.arch},
          {"processors", device.processors},
          {"memory_bytes", device.memory_bytes}};
}

Json ToJson(const client::Limits& limits) {
  return {{"message_bytes", limits.message_bytes},
          {"device_bytes", limits.device_bytes},
          {"host_bytes", limits.host_bytes},
          {"session_bytes", limits.session_bytes},
          {"session_tensors", limits.session_tensors},
          {"sessions", limits.sessions},
          {"steps", limits.steps},
          {"rank", limits.rank},
          {"request_seconds", limits.request_seconds},
          {"session_idle_seconds", limits.session_idle_seconds}};
}

Json ToJson(const client::Usage& usage) {
  return {{"device_bytes", usage.device_bytes},
          {"resident_bytes", usage.resident_bytes},
          {"host_bytes", usage.host_bytes},
          {"tensors", usage.tensors},
          {"sessions", usage.sessions},
          {"queued_requests", usage.queued_requests},
          {"running_requests", usage.running_requests}};
}

}  // namespace

std::string RunJson(const client::RunResult& result, const std::string& file) {
  const client::StepResult& step = result.steps[0];
  Json outputs = Json::object();
  for (const auto& [name, tensor] : step.outputs) {
    outputs[name] = {{"dtype", DTypeName(tensor.spec().dtype)}, {"shape", tensor.spec().shape}};
  }
  return Dump({{"op", step.op},
               {"kernel", step.kernel},
               {"config", step.config},
               {"device", result.device},
               {"tflops", step.tflops},
               {"gbps", step.gbps},
               {"timing", ToJson(result.timing)},
               {"transfer", ToJson(result.transfer)},
               {"outputs", outputs},
               {"file", file.empty() ? Json() : Json(file)}});
}

std::string BenchJson(const std::string& op, const client::BenchmarkResult& result) {
  return Dump({{"op", op},
               {"kernel", result.kernel},
               {"config", result.config},
               {"device", result.device},
               {"samples_us", result.samples_us},
               {"median_us", result.median_us},
               {"tflops", result.tflops},
               {"gbps", result.gbps},
               {"flops", result.flops},
               {"bytes", result.bytes},
               {"workspace_bytes", result.workspace_bytes}});
}

std::string OpsJson(std::span<const client::OpSchema> ops) {
  Json list = Json::array();
  for (const client::OpSchema& op : ops) {
    list.push_back({{"name", op.name},
                    {"doc", op.doc},
                    {"inputs", ToJson(op.inputs)},
                    {"outputs", ToJson(op.outputs)},
                    {"attrs", ToJson(op.attrs)},
                    {"kernels", ToJson(op.kernels)}});
  }
  return Dump({{"ops", list}});
}

std::string StatusJson(const std::string& server, const client::ServerInfo& info) {
  return Dump({{"server", server},
               {"version", info.version},
               {"epoch", info.epoch},
               {"uptime_seconds", info.uptime_seconds},
               {"device", ToJson(info.device)},
               {"streams", info.streams},
               {"limits", ToJson(info.limits)},
               {"usage", ToJson(info.usage)}});
}

}  // namespace kernelserve::cli
