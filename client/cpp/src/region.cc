// Regions, and the Client's calls that make and use them.
#include "kernelserve/client/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "client/cpp/src/registration.h"
#include "client/cpp/src/replica_set.h"
#include "kernelserve/client.h"
#include "proto/wire_channel.h"

namespace kernelserve::client {
namespace {

using internal::CallContext;
using internal::Connection;
using internal::SharedMemory;

constexpr size_t kIpcHandleBytes = 64;

Result<Region> Register(internal::ReplicaSet& replicas, SharedMemory memory, uint64_t offset,
                        uint64_t bytes, const CallOptions& options) {
  memory.request.set_offset(offset);
  memory.request.set_bytes(bytes);
  const auto shared = std::make_shared<const SharedMemory>(std::move(memory));
  return replicas.Call<Region>({.at_home = true}, options,
                               [&](Connection& connection, const CallContext& context) {
                                 return internal::Registration::Create(connection, shared, context);
                               });
}

}  // namespace

Region::Region(std::shared_ptr<internal::Registration> registration)
    : registration_(std::move(registration)) {}

const RegionInfo& Region::info() const { return registration_->info(); }
const std::string& Region::replica() const { return registration_->replica(); }
std::span<std::byte> Region::memory() const { return registration_->memory(); }
Status Region::Unregister() const { return registration_->Unregister(); }

Result<Region> Client::AllocateRegion(uint64_t bytes, const CallOptions& options) const {
  if (bytes == 0) return InvalidArgument("a region needs at least one byte");
  FileDescriptor memfd(memfd_create("kernelserve", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  void* data = MAP_FAILED;
  if (memfd.get() >= 0 && ftruncate(memfd.get(), static_cast<off_t>(bytes)) == 0 &&
      fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memfd.get(), 0);
  }
  if (data == MAP_FAILED) {
    return ResourceExhausted("this process cannot share ", bytes, " bytes: ", LastError());
  }
  const std::shared_ptr<void> mapping(data, [bytes](void* mapped) { munmap(mapped, bytes); });
  return Register(*replicas_, {{}, std::move(memfd), mapping}, 0, bytes, options);
}

Result<Region> Client::RegisterPosixRegion(const std::string& key, uint64_t offset, uint64_t bytes,
                                           const CallOptions& options) const {
  v1::RegisterRegionRequest request;
  request.set_key(key);
  return Register(*replicas_, {std::move(request)}, offset, bytes, options);
}

Result<Region> Client::RegisterIpcRegion(std::span<const std::byte> handle, uint64_t offset,
                                         uint64_t bytes, const CallOptions& options) const {
  if (handle.size() != kIpcHandleBytes) {
    return InvalidArgument("a CUDA IPC handle has ", kIpcHandleBytes, " bytes, but this has ",
                           handle.size());
  }
  v1::RegisterRegionRequest request;
  request.set_ipc_handle(std::string(reinterpret_cast<const char*>(handle.data()), handle.size()));
  return Register(*replicas_, {std::move(request)}, offset, bytes, options);
}

Result<std::vector<RegionInfo>> Client::ListRegions(const CallOptions& options) const {
  v1::ListRegionsResponse reply;
  KS_RETURN_IF_ERROR(replicas_->Route(
      {.at_home = true}, options, [&](Connection& connection, const CallContext& context) {
        return connection.Call(wire::kListRegionsPath, v1::ListRegionsRequest(), reply, context);
      }));
  std::vector<RegionInfo> regions;
  for (const v1::Region& region : reply.regions()) regions.push_back(internal::FromProto(region));
  return regions;
}

Result<ResidentTensor> Client::Put(const RegionTensor& tensor, const CallOptions& options) const {
  KS_ASSIGN_OR_RETURN(const RunResult result,
                      Run(Step{.op = "copy", .inputs = {{"x", tensor}}, .keep = true}, options));
  if (!result.steps.back().kept.contains("out")) return Internal("the server kept no copy");
  return result.kept();
}

Status Client::GetInto(const ResidentTensor& tensor, const RegionRange& destination,
                       const CallOptions& options) const {
  const Step step = {.op = "copy", .inputs = {{"x", tensor}}, .into = {{"out", destination}}};
  return Run(step, options).status();
}

}  // namespace kernelserve::client
