#include "kernelserve/client.h"

#include <utility>

#include "client/cpp/src/replica_set.h"
#include "client/cpp/src/request.h"
#include "client/cpp/src/transfer.h"
#include "kernelserve/v1/info.pb.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client {
namespace {

using internal::CallContext;
using internal::Connection;
using internal::Owner;
using internal::Placement;
using internal::ReplicaSet;

constexpr Placement kAtHome = {.at_home = true};

// `work` is a span of steps, or a program's call.
template <typename Work>
Result<RunResult> RunWork(ReplicaSet& replicas, const Work& work, const CallOptions& options) {
  const auto attempt = [&](Connection& connection,
                           const CallContext& context) -> Result<RunResult> {
    KS_ASSIGN_OR_RETURN(internal::PendingRun run,
                        internal::PendingRun::Prepare(connection, work, options, context));
    v1::RunResponse& reply = run.NewReply();
    const Result<std::vector<wire::Payload>> payloads =
        connection.Exchange(wire::kRunPath, run.request(), reply, context, run.payloads());
    if (payloads.ok()) return run.Finish(reply, *payloads);
    return run.Fail(payloads.status());
  };
  return replicas.Call<RunResult>(Placement::Of(work), options, attempt);
}

Result<ResidentTensor> Upload(ReplicaSet& replicas, const internal::HostTensor& tensor,
                              const CallOptions& options) {
  return replicas.Call<ResidentTensor>(
      kAtHome, options, [&](Connection& connection, const CallContext& context) {
        return internal::Upload(connection, tensor, Owner::kUser, context);
      });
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
                 device.memory_bytes(), device.uuid()},
      .streams = info.streams(),
      .limits = {limits.message_bytes(), limits.device_bytes(), limits.host_bytes(),
                 limits.session_bytes(), limits.session_tensors(), limits.sessions(),
                 limits.steps(), limits.rank(), limits.request_seconds(),
                 limits.session_idle_seconds(), limits.shared_bytes(), limits.session_regions(),
                 limits.session_programs()},
      .usage = {usage.device_bytes(), usage.resident_bytes(), usage.host_bytes(), usage.tensors(),
                usage.sessions(), usage.queued_requests(), usage.running_requests(),
                usage.regions(), usage.programs(), usage.graph_bytes()},
      .identity = info.identity(),
      .may_share = info.may_share(),
  };
}

// `method` is Connection::Call or Connection::Query.
Status AskHome(ReplicaSet& replicas, decltype(&Connection::Call) method, const char* path,
               const Connection::Message& request, Connection::Message& reply,
               const CallOptions& options) {
  return replicas.Route(kAtHome, options, [&](Connection& connection, const CallContext& context) {
    return (connection.*method)(path, request, reply, context);
  });
}

// Every operator when `op` is empty.
Result<std::vector<OpSchema>> QueryOps(ReplicaSet& replicas, const std::string& op,
                                       const CallOptions& options) {
  v1::ListOpsRequest request;
  request.set_op(op);
  v1::ListOpsResponse reply;
  KS_RETURN_IF_ERROR(
      AskHome(replicas, &Connection::Query, wire::kListOpsPath, request, reply, options));
  std::vector<OpSchema> ops;
  for (const v1::OpSchema& schema : reply.ops()) ops.push_back(FromProto(schema));
  return ops;
}

Result<std::vector<TensorInfo>> QueryTensors(ReplicaSet& replicas, bool preloaded,
                                             const CallOptions& options) {
  v1::ListTensorsRequest request;
  request.set_preloaded(preloaded);
  v1::ListTensorsResponse reply;
  KS_RETURN_IF_ERROR(
      AskHome(replicas, &Connection::Call, wire::kListTensorsPath, request, reply, options));
  std::vector<TensorInfo> tensors;
  for (const v1::ResidentTensor& tensor : reply.tensors()) {
    KS_ASSIGN_OR_RETURN(TensorSpec spec, wire::FromProto(tensor.spec()));
    tensors.push_back({tensor.handle(), std::move(spec), tensor.sealed(), tensor.version()});
  }
  return tensors;
}

}  // namespace

Result<Client> Client::Connect(const std::string& address, const ClientOptions& options) {
  KS_ASSIGN_OR_RETURN(std::shared_ptr<ReplicaSet> replicas, ReplicaSet::Open(address, options));
  return Client(std::move(replicas));
}

Status Client::Probe(const std::string& address, const ClientOptions& options) {
  return ReplicaSet::Probe(address, options);
}

Client::Client(std::shared_ptr<ReplicaSet> replicas) : replicas_(std::move(replicas)) {}

Client& Client::operator=(Client&& other) noexcept = default;

Client::~Client() = default;

std::string Client::session() const { return replicas_->Home()->session(); }

std::vector<ReplicaInfo> Client::replicas() const { return replicas_->Describe(); }

Result<RunResult> Client::Run(const Step& step, const CallOptions& options) const {
  return RunWork(*replicas_, std::span(&step, 1), options);
}

Result<RunResult> Client::Run(const std::vector<Step>& steps, const CallOptions& options) const {
  return RunWork(*replicas_, std::span(steps), options);
}

Result<RunResult> Client::Run(const ProgramCall& call, const CallOptions& options) const {
  return RunWork(*replicas_, call, options);
}

Result<BenchmarkResult> Client::Benchmark(const BenchmarkRequest& request,
                                          const CallOptions& options) const {
  Placement placement = kAtHome;
  for (const auto& [name, input] : request.inputs) {
    if (const auto* tensor = std::get_if<ResidentTensor>(&input)) placement.Bind(tensor->replica());
  }
  return replicas_->Call<BenchmarkResult>(
      placement, options, [&](Connection& connection, const CallContext& context) {
        return internal::RunBenchmark(connection, request, context);
      });
}

Result<ResidentTensor> Client::Put(const Tensor& tensor, const CallOptions& options) const {
  return Upload(*replicas_, internal::HostTensor::Of(tensor), options);
}

Result<ResidentTensor> Client::Put(const TensorView& tensor, const CallOptions& options) const {
  return Upload(*replicas_, {tensor}, options);
}

Result<ResidentTensor> Client::Zeros(const TensorSpec& spec, const CallOptions& options) const {
  return replicas_->Call<ResidentTensor>(
      kAtHome, options, [&](Connection& connection, const CallContext& context) {
        return internal::Create(connection, spec, /*zeros=*/true, Owner::kUser, context);
      });
}

Result<Tensor> Client::Get(const ResidentTensor& tensor, const CallOptions& options) const {
  KS_ASSIGN_OR_RETURN(Tensor host, Tensor::Allocate(tensor.spec()));
  KS_RETURN_IF_ERROR(
      GetInto(tensor, std::span(static_cast<std::byte*>(host.data()), host.bytes()), options));
  return host;
}

Status Client::GetInto(const ResidentTensor& tensor, std::span<std::byte> destination,
                       const CallOptions& options) const {
  if (std::cmp_not_equal(destination.size(), tensor.spec().bytes())) {
    return InvalidArgument(tensor.spec(), " has ", tensor.spec().bytes(),
                           " bytes, but the destination has ", destination.size());
  }
  Placement placement;
  placement.Bind(tensor.replica());
  return replicas_->Route(
      placement, options, [&](Connection& connection, const CallContext& context) {
        const std::span bytes(reinterpret_cast<char*>(destination.data()), destination.size());
        return internal::ReadBytes(connection, tensor.handle(), bytes, context);
      });
}

Result<ResidentTensor> Client::Attach(const std::string& handle, const CallOptions& options) const {
  return replicas_->Call<ResidentTensor>(kAtHome, options,
                                         [&](Connection& connection, const CallContext& context) {
                                           return internal::Find(connection, handle, context);
                                         });
}

Result<std::vector<TensorInfo>> Client::ListTensors(const CallOptions& options) const {
  return QueryTensors(*replicas_, /*preloaded=*/false, options);
}

Result<std::vector<TensorInfo>> Client::ListPreloaded(const CallOptions& options) const {
  return QueryTensors(*replicas_, /*preloaded=*/true, options);
}

Result<std::vector<OpSchema>> Client::ListOps(const CallOptions& options) const {
  return QueryOps(*replicas_, "", options);
}

Result<OpSchema> Client::GetOp(const std::string& op, const CallOptions& options) const {
  if (op.empty()) return InvalidArgument("the operator's name is empty");
  KS_ASSIGN_OR_RETURN(std::vector<OpSchema> ops, QueryOps(*replicas_, op, options));
  if (ops.empty()) return NotFound("unknown operator ", Quote(op));
  return std::move(ops.front());
}

Result<ServerInfo> Client::GetServerInfo(const CallOptions& options) const {
  v1::ServerInfoResponse reply;
  KS_RETURN_IF_ERROR(AskHome(*replicas_, &Connection::Query, wire::kServerInfoPath,
                             v1::ServerInfoRequest(), reply, options));
  return FromProto(reply);
}

Status Client::CheckHealth(const CallOptions& options) const {
  return replicas_->Route({.may_wait = false}, options,
                          [](Connection& connection, const CallContext& context) {
                            return connection.CheckHealth(context);
                          });
}

}  // namespace kernelserve::client
