// The native methods on shared regions.
#include "kernelserve/v1/region.pb.h"
#include "proto/wire_channel.h"
#include "server/rpc/local_socket.h"
#include "server/rpc/regions.h"

namespace kernelserve::rpc {
namespace {

void Describe(const engine::RegionInfo& info, v1::Region& region) {
  region.set_name(info.name);
  region.set_kind(info.on_device ? v1::REGION_KIND_DEVICE : v1::REGION_KIND_SYSTEM);
  region.set_offset(info.offset);
  region.set_bytes(info.bytes);
  region.set_key(info.key);
  region.set_pinned(info.pinned);
}

Result<engine::RegionRequest> ReadRegistration(Call& call,
                                               const v1::RegisterRegionRequest& request) {
  engine::RegionRequest region = {request.name(), {}, request.offset(), request.bytes()};
  if (request.has_key()) {
    region.memory = engine::PosixKey{request.key()};
  } else if (request.has_ipc_handle()) {
    region.memory = engine::IpcHandle{request.ipc_handle()};
  } else if (!request.has_ticket()) {
    return InvalidArgument("the request has no key, ticket or ipc_handle");
  } else if (call.service().socket == nullptr) {
    return FailedPrecondition("this server has no Unix socket, so it gives out no tickets");
  } else {
    KS_ASSIGN_OR_RETURN(region.memory, call.service().socket->Redeem(request.ticket()));
  }
  return region;
}

v1::RegisterRegionResponse Registered(const engine::RegionInfo& info) {
  v1::RegisterRegionResponse response;
  Describe(info, *response.mutable_region());
  return response;
}

Result<std::vector<std::string>> ReadNames(Call& /*call*/,
                                           const v1::UnregisterRegionsRequest& request) {
  return std::vector<std::string>(request.names().begin(), request.names().end());
}

Result<v1::ListRegionsResponse> DescribeRegions(Call& call,
                                                const v1::ListRegionsRequest& /*empty*/) {
  KS_ASSIGN_OR_RETURN(const std::vector<engine::RegionInfo> infos, ListRegions(call));
  v1::ListRegionsResponse response;
  for (const engine::RegionInfo& info : infos) Describe(info, *response.add_regions());
  return response;
}

}  // namespace

Result<std::vector<engine::RegionInfo>> ListRegions(Call& call) {
  KS_ASSIGN_OR_RETURN(const engine::Caller caller, call.MakeCaller());
  if (!caller.CheckMayShare().ok()) return std::vector<engine::RegionInfo>();
  return call.service().engine.store().ListRegions(*caller.session);
}

std::vector<Method> RegionMethods() {
  return {{wire::kRegisterRegionPath,
           Make<RegisterHandler<v1::RegisterRegionRequest, ReadRegistration, Registered>>,
           WhileDraining::kToDeliver},
          {wire::kUnregisterRegionsPath,
           Make<UnregisterHandler<v1::UnregisterRegionsRequest, v1::UnregisterRegionsResponse,
                                  ReadNames>>,
           WhileDraining::kToDeliver},
          {wire::kListRegionsPath, Make<Immediate<v1::ListRegionsRequest, DescribeRegions>>,
           WhileDraining::kToDeliver}};
}

}  // namespace kernelserve::rpc
