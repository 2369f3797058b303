// Sessions, and what the server says about itself.
#include "kernelserve/v1/service.pb.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"
#include "server/rpc/methods.h"

namespace kernelserve::rpc {
namespace {

Result<v1::OpenSessionResponse> OpenSession(Call& call, const v1::OpenSessionRequest& request) {
  KS_ASSIGN_OR_RETURN(
      const engine::SessionInfo info,
      call.service().engine.store().OpenSession(request.idle_seconds(), call.peer().owner));
  v1::OpenSessionResponse response;
  response.set_session(info.name);
  response.set_idle_seconds(info.idle_seconds);
  response.set_quota_bytes(info.quota_bytes);
  return response;
}

Result<v1::CloseSessionResponse> CloseSession(Call& call,
                                              const v1::CloseSessionRequest& /*empty*/) {
  KS_RETURN_IF_ERROR(
      call.service().engine.store().CloseSession(call.session_name(), call.peer().owner));
  return v1::CloseSessionResponse();
}

// Its reference to the session keeps that from expiring, and asks nothing of the caller's process.
class HoldHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    v1::HoldSessionRequest request;
    KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
    if (call().session_name().empty()) {
      return InvalidArgument("the call names no session, and the default one cannot be held");
    }
    KS_ASSIGN_OR_RETURN(session_, FindSession());
    call().set_rpc_label({});  // However it ends from here on, that is no failure.
    return OnTick();
  }

  Status OnTick() override {
    if (!session_) return {};
    KS_RETURN_IF_ERROR(FindSession().status());
    if (Clock::now() < next_heartbeat_ || call().unsent() > 0) return {};
    next_heartbeat_ = Clock::now() + kHeartbeatInterval;
    call().Send(call().TakeSlot(), {wire::Encode(v1::HoldSessionResponse())});
    return {};
  }

 private:
  // Proxies end a stream that is silent for 30 or 60 seconds.
  static constexpr auto kHeartbeatInterval = std::chrono::seconds(20);

  Result<std::shared_ptr<engine::Session>> FindSession() const {
    return engine().store().FindSession(call().session_name(), call().peer().owner);
  }

  std::shared_ptr<engine::Session> session_;
  Clock::time_point next_heartbeat_;
};

// For calls that need no session: a caller whose session is gone may still ask why.
void KeepSessionAlive(Call& call) {
  if (!call.session_name().empty()) std::ignore = call.MakeCaller();
}

template <typename Def, typename Schemas>
auto& AddNamed(const Def& def, Schemas* schemas) {
  auto& schema = *schemas->Add();
  schema.set_name(def.name);
  schema.set_doc(def.doc);
  return schema;
}

void DescribeOp(const engine::Engine& engine, const OpDef& op, v1::ListOpsResponse& response) {
  v1::OpSchema& schema = AddNamed(op, response.mutable_ops());
  for (const InputDef& def : op.inputs) {
    v1::InputSchema& input = AddNamed(def, schema.mutable_inputs());
    for (const DType dtype : def.dtypes) input.add_dtypes(wire::ToProto(dtype));
    input.set_is_optional(def.optional);
    input.set_in_place(def.in_place);
  }
  for (const OutputDef& def : op.outputs) {
    AddNamed(def, schema.mutable_outputs()).set_on_request(def.on_request);
  }
  for (const AttrDef& def : op.attrs) {
    v1::AttrSchema& attr = AddNamed(def, schema.mutable_attrs());
    attr.set_type(std::string(AttrTypeName(def.type)));
    if (def.default_value) *attr.mutable_default_value() = wire::ToProto(*def.default_value);
    for (const std::string& choice : def.choices) attr.add_choices(choice);
  }
  for (const Kernel* def : engine.registry().Kernels(op.name, engine.device())) {
    v1::KernelSchema& kernel = AddNamed(*def, schema.mutable_kernels());
    for (const std::string& config : def->configs) kernel.add_configs(config);
  }
}

Result<v1::ListOpsResponse> ListOps(Call& call, const v1::ListOpsRequest& request) {
  KeepSessionAlive(call);
  const engine::Engine& engine = call.service().engine;
  v1::ListOpsResponse response;
  if (request.op().empty()) {
    for (const OpDef* op : engine.registry().Ops()) DescribeOp(engine, *op, response);
  } else {
    KS_ASSIGN_OR_RETURN(const OpDef* const op, engine.registry().FindOp(request.op()));
    DescribeOp(engine, *op, response);
  }
  return response;
}

void Describe(const DeviceInfo& from, v1::DeviceDescription& device) {
  device.set_id(from.id);
  device.set_name(from.name);
  device.set_arch(from.arch);
  device.set_processors(from.processors);
  device.set_memory_bytes(from.memory_bytes);
  device.set_uuid(from.uuid);
}

void Describe(const engine::Limits& from, v1::Limits& limits) {
  limits.set_message_bytes(from.message_bytes);
  limits.set_device_bytes(from.device_bytes);
  limits.set_host_bytes(from.host_bytes);
  limits.set_session_bytes(from.session_bytes);
  limits.set_session_tensors(from.session_tensors);
  limits.set_sessions(from.sessions);
  limits.set_steps(from.steps);
  limits.set_rank(kMaxRank);
  limits.set_request_seconds(from.request_seconds);
  limits.set_session_idle_seconds(from.session_idle_seconds);
  limits.set_shared_bytes(from.shared_bytes);
  limits.set_session_programs(from.session_programs);
  limits.set_session_regions(from.session_regions);
}

void Describe(const engine::Usage& from, v1::Usage& usage) {
  usage.set_device_bytes(from.memory.device_bytes);
  usage.set_resident_bytes(from.memory.resident_bytes);
  usage.set_host_bytes(from.memory.host_bytes);
  usage.set_tensors(from.store.tensors);
  usage.set_sessions(from.store.sessions);
  usage.set_queued_requests(from.queued_requests);
  usage.set_running_requests(from.running_requests);
  usage.set_programs(from.store.programs);
  usage.set_graph_bytes(from.memory.graphs.bytes);
  usage.set_regions(from.store.regions);
}

Result<v1::ServerInfoResponse> ServerInfo(Call& call, const v1::ServerInfoRequest& /*empty*/) {
  KeepSessionAlive(call);
  engine::Engine& engine = call.service().engine;
  v1::ServerInfoResponse response;
  response.set_version(KERNELSERVE_VERSION);
  response.set_epoch(engine.store().epoch());
  response.set_uptime_seconds(engine::ToMicros(Clock::now() - call.service().started) * 1e-6);
  response.set_streams(engine.streams());
  response.set_identity(call.peer().owner.identity);
  response.set_may_share(call.peer().sharing != engine::Sharing::kNone);
  Describe(engine.device(), *response.mutable_device());
  Describe(engine.limits(), *response.mutable_limits());
  Describe(engine.usage(), *response.mutable_usage());
  return response;
}

}  // namespace

std::vector<Method> InfoMethods() {
  return {{wire::kOpenSessionPath, Make<Immediate<v1::OpenSessionRequest, OpenSession>>},
          {wire::kCloseSessionPath, Make<Immediate<v1::CloseSessionRequest, CloseSession>>,
           WhileDraining::kToDeliver},
          {.path = wire::kHoldSessionPath,
           .make_handler = Make<HoldHandler>,
           .while_draining = WhileDraining::kAlways,
           .is_background = true},
          {wire::kListOpsPath, Make<Immediate<v1::ListOpsRequest, ListOps>>},
          {wire::kServerInfoPath, Make<Immediate<v1::ServerInfoRequest, ServerInfo>>}};
}

}  // namespace kernelserve::rpc
