// Triton's methods on shared memory. Its two kinds of region share one set of names here.
#include "server/rpc/kserve/models.h"
#include "server/rpc/regions.h"

namespace kernelserve::rpc::kserve {
namespace {

using inference::RegionRequest;
using inference::RegionResponse;

// The number in "cuda:1".
uint64_t DeviceNumber(Call& call) {
  const std::string& id = call.service().engine.device().id;
  const size_t colon = id.find(':');
  return colon == std::string::npos ? 0 : std::stoul(id.substr(colon + 1));
}

Result<engine::RegionRequest> ReadSystem(Call& /*call*/, const inference::SystemRegion& request) {
  return engine::RegionRequest{request.name(), engine::PosixKey{request.key()}, request.offset(),
                               request.byte_size()};
}

// The client may number its cards differently, so only the handle says which one it means.
Result<engine::RegionRequest> ReadCuda(Call& /*call*/,
                                       const inference::CudaRegisterRequest& request) {
  return engine::RegionRequest{request.name(), engine::IpcHandle{request.raw_handle()}, 0,
                               request.byte_size()};
}

RegionResponse Registered(const engine::RegionInfo& /*info*/) { return {}; }

// The session's regions of one kind that the request stands for.
Result<std::vector<engine::RegionInfo>> Matching(Call& call, const RegionRequest& request,
                                                 bool on_device) {
  KS_ASSIGN_OR_RETURN(std::vector<engine::RegionInfo> infos, ListRegions(call));
  std::erase_if(infos, [&](const engine::RegionInfo& info) {
    return info.on_device != on_device || (!request.name().empty() && info.name != request.name());
  });
  return infos;
}

// Asking about an unknown region is an error, as in Triton, though unregistering one is not.
Result<std::vector<engine::RegionInfo>> Existing(Call& call, const RegionRequest& request,
                                                 bool on_device) {
  Result<std::vector<engine::RegionInfo>> infos = Matching(call, request, on_device);
  if (!infos.ok() || !infos->empty() || request.name().empty()) return infos;
  return NotFound("this session has no ", on_device ? "CUDA" : "system", " region ",
                  Quote(request.name()));
}

template <bool kOnDevice>
Result<std::vector<std::string>> ReadNames(Call& call, const RegionRequest& request) {
  KS_ASSIGN_OR_RETURN(const std::vector<engine::RegionInfo> infos,
                      Matching(call, request, kOnDevice));
  std::vector<std::string> names;
  names.reserve(infos.size());
  for (const engine::RegionInfo& info : infos) names.push_back(info.name);
  return names;
}

Result<inference::SystemStatusResponse> SystemStatus(Call& call, const RegionRequest& request) {
  KS_ASSIGN_OR_RETURN(const std::vector<engine::RegionInfo> infos, Existing(call, request, false));
  inference::SystemStatusResponse response;
  for (const engine::RegionInfo& info : infos) {
    inference::SystemRegion& region = (*response.mutable_regions())[info.name];
    region.set_name(info.name);
    region.set_key(info.key);
    region.set_offset(info.offset);
    region.set_byte_size(info.bytes);
  }
  return response;
}

Result<inference::CudaStatusResponse> CudaStatus(Call& call, const RegionRequest& request) {
  KS_ASSIGN_OR_RETURN(const std::vector<engine::RegionInfo> infos, Existing(call, request, true));
  inference::CudaStatusResponse response;
  for (const engine::RegionInfo& info : infos) {
    inference::CudaRegion& region = (*response.mutable_regions())[info.name];
    region.set_name(info.name);
    region.set_device_id(DeviceNumber(call));
    region.set_byte_size(info.bytes);
  }
  return response;
}

}  // namespace

std::vector<Method> SharedMemoryMethods() {
  return {{"/inference.GRPCInferenceService/SystemSharedMemoryRegister",
           Make<RegisterHandler<inference::SystemRegion, ReadSystem, Registered>>,
           WhileDraining::kToDeliver},
          {"/inference.GRPCInferenceService/SystemSharedMemoryStatus",
           Make<Immediate<RegionRequest, SystemStatus>>, WhileDraining::kToDeliver},
          {"/inference.GRPCInferenceService/SystemSharedMemoryUnregister",
           Make<UnregisterHandler<RegionRequest, RegionResponse, ReadNames<false>>>,
           WhileDraining::kToDeliver},
          {"/inference.GRPCInferenceService/CudaSharedMemoryRegister",
           Make<RegisterHandler<inference::CudaRegisterRequest, ReadCuda, Registered>>,
           WhileDraining::kToDeliver},
          {"/inference.GRPCInferenceService/CudaSharedMemoryStatus",
           Make<Immediate<RegionRequest, CudaStatus>>, WhileDraining::kToDeliver},
          {"/inference.GRPCInferenceService/CudaSharedMemoryUnregister",
           Make<UnregisterHandler<RegionRequest, RegionResponse, ReadNames<true>>>,
           WhileDraining::kToDeliver}};
}

}  // namespace kernelserve::rpc::kserve
