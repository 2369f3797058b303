// gRPC's standard health and reflection services.
#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <optional>

#include "proto/wire_channel.h"
#include "server/rpc/kserve/methods.h"
#include "server/rpc/methods.h"
#include "standard/health.pb.h"
#include "standard/reflection.pb.h"

namespace kernelserve::rpc {
namespace {

using google::protobuf::DescriptorPool;
using ProtoFile = google::protobuf::FileDescriptor;
using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using grpc::reflection::v1::ServerReflectionRequest;
using grpc::reflection::v1::ServerReflectionResponse;

HealthCheckResponse HealthOf(const Service& service, std::string_view name) {
  HealthCheckResponse response;
  if (!name.empty() && name != wire::kServiceName && name != kserve::kServiceName) {
    response.set_status(HealthCheckResponse::SERVICE_UNKNOWN);
  } else if (!service.health().ok()) {
    response.set_status(HealthCheckResponse::NOT_SERVING);
  } else {
    response.set_status(HealthCheckResponse::SERVING);
  }
  return response;
}

Result<HealthCheckResponse> CheckHealth(Call& call, const HealthCheckRequest& request) {
  HealthCheckResponse response = HealthOf(call.service(), request.service());
  if (response.status() != HealthCheckResponse::SERVICE_UNKNOWN) return response;
  return NotFound("unknown service ", Quote(request.service()));
}

class WatchHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    engine::Budget& watches = call().service().health_watches;
    slot_ = watches.TryReserve(1);
    if (!slot_) return ResourceExhausted(watches.limit(), " callers already watch the health");
    KS_RETURN_IF_ERROR(wire::Decode(message, request_.emplace(), kMaxRequestBytes).status());
    return OnTick();
  }

  Status OnTick() override {
    if (!request_) return {};
    const bool last = draining();  // Read first, so that the last status is NOT_SERVING.
    const HealthCheckResponse response = HealthOf(call().service(), request_->service());
    if (std::exchange(sent_, response.status()) != response.status()) {
      call().Send(call().TakeSlot(), {wire::Encode(response)});
    }
    if (last) call().Finish(ShuttingDown());
    return {};
  }

 private:
  static constexpr size_t kMaxRequestBytes = 4096;  // It is kept for as long as the call lasts.

  std::optional<engine::Reservation> slot_;
  std::optional<HealthCheckRequest> request_;
  HealthCheckResponse::ServingStatus sent_ = HealthCheckResponse::UNKNOWN;
};

void SetNotFound(ServerReflectionResponse& response) {
  response.mutable_error_response()->set_error_code(static_cast<int>(StatusCode::kNotFound));
  response.mutable_error_response()->set_error_message("the server knows no such name");
}

// The file, then everything that it imports.
void SetFiles(const ProtoFile* first, ServerReflectionResponse& response) {
  if (first == nullptr) {
    SetNotFound(response);
    return;
  }
  std::vector<const ProtoFile*> files = {first};
  for (size_t i = 0; i < files.size(); ++i) {
    const ProtoFile& file = *files[i];
    google::protobuf::FileDescriptorProto proto;
    file.CopyTo(&proto);
    file.CopyJsonNameTo(&proto);
    response.mutable_file_descriptor_response()->add_file_descriptor_proto(
        proto.SerializeAsString());
    for (int j = 0; j < file.dependency_count(); ++j) {
      if (std::ranges::count(files, file.dependency(j)) == 0) files.push_back(file.dependency(j));
    }
  }
}

Result<ServerReflectionResponse> Reflect(const ServerReflectionRequest& request) {
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  ServerReflectionResponse response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  if (request.has_list_services()) {
    for (const char* name : {"grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection",
                             kserve::kServiceName, wire::kServiceName}) {
      response.mutable_list_services_response()->add_service()->set_name(name);
    }
  } else if (request.has_file_by_filename()) {
    SetFiles(pool.FindFileByName(request.file_by_filename()), response);
  } else if (request.has_file_containing_symbol()) {
    SetFiles(pool.FindFileContainingSymbol(request.file_containing_symbol()), response);
  } else if (request.has_all_extension_numbers_of_type() &&
             pool.FindMessageTypeByName(request.all_extension_numbers_of_type()) != nullptr) {
    // No message here has extensions.
    response.mutable_all_extension_numbers_response()->set_base_type_name(
        request.all_extension_numbers_of_type());
  } else if (request.message_request_case() == ServerReflectionRequest::MESSAGE_REQUEST_NOT_SET) {
    return InvalidArgument("the reflection request asks for nothing");
  } else {
    SetNotFound(response);
  }
  return response;
}

class ReflectionHandler final : public Handler {
 public:
  using Handler::Handler;

  void OnStart() override { call().Read(Call::ReadTimeout::kNone); }

  Status OnMessage(const grpc::ByteBuffer& message) override {
    ServerReflectionRequest request;
    KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
    KS_ASSIGN_OR_RETURN(const ServerReflectionResponse response, Reflect(request));
    call().Send(call().TakeSlot(), {wire::Encode(response)});
    return {};
  }

  Status OnSent() override {
    OnStart();
    return {};
  }

  Status OnHalfClose() override {
    call().Finish({});
    return {};
  }

  Status OnTick() override { return draining() ? ShuttingDown() : Status(); }
};

}  // namespace

std::vector<Method> StandardMethods() {
  return {
      {.path = wire::kHealthCheckPath,
       .make_handler = Make<Immediate<HealthCheckRequest, CheckHealth>>,
       .while_draining = WhileDraining::kAlways,
       .is_probe = true},
      {.path = "/grpc.health.v1.Health/Watch",
       .make_handler = Make<WatchHandler>,
       .while_draining = WhileDraining::kAlways,
       .is_probe = true},
      {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Make<ReflectionHandler>},
      {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Make<ReflectionHandler>}};
}

}  // namespace kernelserve::rpc
