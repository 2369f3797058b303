#include "kernelserve/client.h"

#include <google/protobuf/wrappers.pb.h>

#include <utility>

#include "client/cpp/src/request.h"
#include "kernelserve/v1/info.pb.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client {
namespace {

using internal::Connection;
using internal::Deadline;

Result<RunResult> RunSteps(Connection& connection, std::span<const Step> steps, Deadline deadline) {
  KS_ASSIGN_OR_RETURN(internal::PendingRun run,
                      internal::PendingRun::Prepare(connection, steps, deadline));
  v1::RunResponse reply;
  KS_ASSIGN_OR_RETURN(
      const std::vector<wire::Payload> payloads,
      connection.Call(wire::kRunPath, run.request(), reply, deadline, run.payloads()));
  return run.Finish(reply, payloads);
}

InputSchema FromProto(const v1::InputSchema& input) {
  InputSchema schema{input.name(), input.doc(), {}, input.is_optional(), input.in_place()};
  for (const int number : input.dtypes()) {
    // A newer server may know more dtypes.
    const Result<DType> dtype = wire::FromProto(static_cast<v1::DType>(number));
    if (dtype.ok()) schema.dtypes.push_back(*dtype);
  }
  return schema;
}

AttrSchema FromProto(const v1::AttrSchema& attr) {
  AttrSchema schema{attr.name(), attr.doc(), attr.type()};
  const Result<AttrValue> value = wire::FromProto(attr.default_value());
  if (value.ok()) schema.default_value = *value;
  schema.choices.assign(attr.choices().begin(), attr.choices().end());
  return schema;
}

OpSchema FromProto(const v1::OpSchema& op) {
  OpSchema schema{op.name(), op.doc()};
  for (const v1::InputSchema& input : op.inputs()) schema.inputs.push_back(FromProto(input));
  for (const v1::OutputSchema& output : op.outputs()) {
    schema.outputs.push_back({output.name(), output.doc(), output.on_request()});
  }
  for (const v1::AttrSchema& attr : op.attrs()) schema.attrs.push_back(FromProto(attr));
  for (const v1::KernelSchema& kernel : op.kernels()) {
    schema.kernels.push_back(
        {kernel.name(), kernel.doc(), {kernel.configs().begin(), kernel.configs().end()}});
  }
  return schema;
}

ServerInfo FromProto(const v1::ServerInfoResponse& info) {
  const v1::DeviceDescription& device = info.device();
  const v1::Limits& limits = info.limits();
  const v1::Usage& usage = info.usage();
  return {
      .version = info.version(),
      .epoch = info.epoch(),
      .uptime_seconds = info.uptime_seconds(),
      .device = {device.id(), device.name(), device.arch(), device.processors(),
                 device.memory_bytes()},
      .streams = info.streams(),
      .limits = {limits.message_bytes(), limits.device_bytes(), limits.host_bytes(),
                 limits.session_bytes(), limits.session_tensors(), limits.sessions(),
                 limits.steps(), limits.rank(), limits.request_seconds(),
                 limits.session_idle_seconds()},
      .usage = {usage.device_bytes(), usage.resident_bytes(), usage.host_bytes(), usage.tensors(),
                usage.sessions(), usage.queued_requests(), usage.running_requests()},
  };
}

// Every operator when `op` is empty.
Result<std::vector<OpSchema>> QueryOps(Connection& connection, const std::string& op,
                                       Deadline deadline) {
  v1::ListOpsRequest request;
  request.set_op(op);
  v1::ListOpsResponse reply;
  KS_RETURN_IF_ERROR(connection.Query(wire::kListOpsPath, request, reply, deadline));
  std::vector<OpSchema> ops;
  for (const v1::OpSchema& schema : reply.ops()) ops.push_back(FromProto(schema));
  return ops;
}

}  // namespace

Result<Client> Client::Connect(const std::string& address, const ClientOptions& options) {
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection, Connection::Open(address, options));
  return Client(std::move(connection));
}

Client::Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

Client& Client::operator=(Client&& other) noexcept {
  Client replaced(std::move(other));
  connection_.swap(replaced.connection_);
  return *this;
}

Client::~Client() {
  if (connection_) connection_->Close();
}

std::string Client::session() const { return connection_->session(); }

Result<RunResult> Client::Run(const Step& step, const CallOptions& options) const {
  return RunSteps(*connection_, {&step, 1}, connection_->DeadlineFor(options));
}

Result<RunResult> Client::Run(const std::vector<Step>& steps, const CallOptions& options) const {
  return RunSteps(*connection_, steps, connection_->DeadlineFor(options));
}

Result<BenchmarkResult> Client::Benchmark(const BenchmarkRequest& request,
                                          const CallOptions& options) const {
  return internal::RunBenchmark(*connection_, request, connection_->DeadlineFor(options));
}

Result<ResidentTensor> Client::Put(const Tensor& tensor, const CallOptions& options) const {
  return internal::Upload(*connection_, internal::HostTensor::Of(tensor),
                          connection_->DeadlineFor(options));
}

Result<ResidentTensor> Client::Put(const TensorView& tensor, const CallOptions& options) const {
  return internal::Upload(*connection_, {tensor}, connection_->DeadlineFor(options));
}

Result<ResidentTensor> Client::Zeros(const TensorSpec& spec, const CallOptions& options) const {
  return internal::Create(*connection_, spec, /*zeros=*/true, connection_->DeadlineFor(options));
}

Result<Tensor> Client::Get(const ResidentTensor& tensor, const CallOptions& options) const {
  return internal::Download(*connection_, tensor, connection_->DeadlineFor(options));
}

Status Client::GetInto(const ResidentTensor& tensor, std::span<std::byte> destination,
                       const CallOptions& options) const {
  if (std::cmp_not_equal(destination.size(), tensor.spec().bytes())) {
    return InvalidArgument(tensor.spec(), " has ", tensor.spec().bytes(),
                           " bytes, but the destination has ", destination.size());
  }
  return internal::DownloadInto(*connection_, tensor, destination.data(),
                                connection_->DeadlineFor(options));
}

Result<ResidentTensor> Client::Attach(const std::string& handle, const CallOptions& options) const {
  v1::ListTensorsRequest request;
  request.add_handles(handle);
  v1::ListTensorsResponse reply;
  const Deadline deadline = connection_->DeadlineFor(options);
  KS_RETURN_IF_ERROR(connection_->Call(wire::kListTensorsPath, request, reply, deadline).status());
  if (reply.tensors().empty()) return NotFound("this session has no tensor ", Quote(handle));
  KS_ASSIGN_OR_RETURN(ResidentTensor tensor, internal::Adopt(*connection_, reply.tensors(0)));
  tensor.Detach();
  return tensor;
}

Result<std::vector<TensorInfo>> Client::ListTensors(const CallOptions& options) const {
  const v1::ListTensorsRequest request;
  v1::ListTensorsResponse reply;
  const Deadline deadline = connection_->DeadlineFor(options);
  KS_RETURN_IF_ERROR(connection_->Call(wire::kListTensorsPath, request, reply, deadline).status());
  std::vector<TensorInfo> tensors;
  for (const v1::ResidentTensor& tensor : reply.tensors()) {
    KS_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(tensor.spec()));
    tensors.push_back({tensor.handle(), std::move(spec), tensor.sealed(), tensor.version()});
  }
  return tensors;
}

Result<std::vector<OpSchema>> Client::ListOps(const CallOptions& options) const {
  return QueryOps(*connection_, "", connection_->DeadlineFor(options));
}

Result<OpSchema> Client::GetOp(const std::string& op, const CallOptions& options) const {
  if (op.empty()) return InvalidArgument("the operator's name is empty");
  KS_ASSIGN_OR_RETURN(std::vector<OpSchema> ops,
                      QueryOps(*connection_, op, connection_->DeadlineFor(options)));
  if (ops.empty()) return NotFound("unknown operator ", Quote(op));
  return std::move(ops.front());
}

Result<ServerInfo> Client::GetServerInfo(const CallOptions& options) const {
  v1::ServerInfoResponse reply;
  KS_RETURN_IF_ERROR(connection_->Query(wire::kServerInfoPath, v1::ServerInfoRequest(), reply,
                                        connection_->DeadlineFor(options)));
  return FromProto(reply);
}

Status Client::CheckHealth(const CallOptions& options) const {
  // The health check's messages are encoded like these: one string, and one enum.
  constexpr int kServing = 1;
  const google::protobuf::StringValue whole_server;
  google::protobuf::Int32Value state;
  KS_RETURN_IF_ERROR(connection_->Query(wire::kHealthCheckPath, whole_server, state,
                                        connection_->DeadlineFor(options)));
  if (state.value() == kServing) return {};
  return connection_->Diagnose(Unavailable("it reports that it is not serving"));
}

}  // namespace kernelserve::client
