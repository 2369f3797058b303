// What both ends of a connection agree on: names, and settings for bulk transfer.
#pragma once

#include <cstddef>

namespace grpc {
class ChannelArguments;
class ServerBuilder;
}  // namespace grpc

namespace kernelserve::wire {

inline constexpr const char* kServiceName = "kernelserve.v1.KernelServe";

inline constexpr const char* kRunPath = "/kernelserve.v1.KernelServe/Run";
inline constexpr const char* kRunStreamPath = "/kernelserve.v1.KernelServe/RunStream";
inline constexpr const char* kBenchmarkPath = "/kernelserve.v1.KernelServe/Benchmark";
inline constexpr const char* kRunLoopPath = "/kernelserve.v1.KernelServe/RunLoop";
inline constexpr const char* kCreateProgramPath = "/kernelserve.v1.KernelServe/CreateProgram";
inline constexpr const char* kListProgramsPath = "/kernelserve.v1.KernelServe/ListPrograms";
inline constexpr const char* kReleaseProgramsPath = "/kernelserve.v1.KernelServe/ReleasePrograms";
inline constexpr const char* kCreateTensorPath = "/kernelserve.v1.KernelServe/CreateTensor";
inline constexpr const char* kWriteTensorPath = "/kernelserve.v1.KernelServe/WriteTensor";
inline constexpr const char* kSealTensorPath = "/kernelserve.v1.KernelServe/SealTensor";
inline constexpr const char* kReadTensorPath = "/kernelserve.v1.KernelServe/ReadTensor";
inline constexpr const char* kListTensorsPath = "/kernelserve.v1.KernelServe/ListTensors";
inline constexpr const char* kReleaseTensorsPath = "/kernelserve.v1.KernelServe/ReleaseTensors";
inline constexpr const char* kRegisterRegionPath = "/kernelserve.v1.KernelServe/RegisterRegion";
inline constexpr const char* kUnregisterRegionsPath =
    "/kernelserve.v1.KernelServe/UnregisterRegions";
inline constexpr const char* kListRegionsPath = "/kernelserve.v1.KernelServe/ListRegions";
inline constexpr const char* kOpenSessionPath = "/kernelserve.v1.KernelServe/OpenSession";
inline constexpr const char* kHoldSessionPath = "/kernelserve.v1.KernelServe/HoldSession";
inline constexpr const char* kCloseSessionPath = "/kernelserve.v1.KernelServe/CloseSession";
inline constexpr const char* kListOpsPath = "/kernelserve.v1.KernelServe/ListOps";
inline constexpr const char* kServerInfoPath = "/kernelserve.v1.KernelServe/ServerInfo";
inline constexpr const char* kHealthCheckPath = "/grpc.health.v1.Health/Check";

// The metadata key under which a call names its session.
inline constexpr const char* kSessionKey = "kernelserve-session";
// The trailing metadata key of Status::retry_after_ms.
inline constexpr const char* kRetryAfterKey = "kernelserve-retry-after-ms";
// The trailing metadata key of Status::reason.
inline constexpr const char* kReasonKey = "kernelserve-reason";

// Added to the Unix socket's path, it gives the socket that takes file descriptors.
inline constexpr const char* kDescriptorSocketSuffix = ".fd";

// Small enough to stay in cache between the socket and its destination.
inline constexpr size_t kChunkBytes = size_t{1} << 20;

// A client's pings find a server that vanished without closing its connection.
inline constexpr int kPingIntervalMs = 30'000;

// Each channel made with these has a connection of its own, takes messages of any size, and
// repeats only a call that the server never saw.
void TuneChannel(grpc::ChannelArguments& arguments);

// The matching settings, and no sharing of ports. Message limits are left to the caller.
void TuneServer(grpc::ServerBuilder& builder);

// Makes glibc keep gRPC's freed receive buffers, which it would otherwise map and fault in again
// for every chunk. Affects the whole process.
void TuneAllocator();

}  // namespace kernelserve::wire
