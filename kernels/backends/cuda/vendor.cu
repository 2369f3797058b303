// What the GPU back end does differently on CUDA.
#include <cuda.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <tuple>

#include "kernels/backends/cuda/occupancy.h"
#include "kernels/backends/gpu/vendor.h"
#include "kernels/backends/gpu_uuid.h"

namespace kernelserve::gpu {
namespace {

double Attribute(KS_GPU(DeviceAttr) attribute, int index) {
  int value = 0;
  (void)KS_GPU(DeviceGetAttribute)(&value, attribute, index);
  return std::max(value, 1);
}

// A limit belongs to the kernel, not the launch, so it only ever rises: concurrent launches would
// otherwise undo each other's setting. Remembering it spares each launch a call to the driver.
Status RaiseLimit(const void* kernel, cudaFuncAttribute attribute, int value, const char* what) {
  int device = 0;
  KS_RETURN_IF_ERROR(Check(cudaGetDevice(&device), "finding the device"));
  static std::mutex mutex;
  static std::map<std::tuple<int, const void*, cudaFuncAttribute>, int> limits;
  const std::scoped_lock lock(mutex);
  int& limit = limits[{device, kernel, attribute}];
  if (value <= limit) return {};
  KS_RETURN_IF_ERROR(Check(cudaFuncSetAttribute(kernel, attribute, value), what));
  limit = value;
  return {};
}

using Attributes = std::array<cudaLaunchAttribute, 2>;

// Also lifts the kernel's limits to what the grid needs. The result points into `attributes`.
Result<cudaLaunchConfig_t> Configure(const void* kernel, const Grid& grid, NativeStream stream,
                                     Attributes& attributes) {
  constexpr int kPortableCluster = 8;
  constexpr int kDefaultSharedBytes = 48 << 10;
  cudaLaunchConfig_t config = {.gridDim = dim3(grid.blocks),
                               .blockDim = dim3(grid.threads),
                               .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                               .stream = stream,
                               .attrs = attributes.data(),
                               .numAttrs = 0};
  if (grid.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.pdl) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > kPortableCluster) {
    KS_RETURN_IF_ERROR(RaiseLimit(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1,
                                  "allowing large clusters"));
  }
  if (grid.shared_bytes > kDefaultSharedBytes) {
    KS_RETURN_IF_ERROR(RaiseLimit(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  grid.shared_bytes, "reserving shared memory"));
  }
  return config;
}

}  // namespace

Result<DeviceInfo> Describe(int index) {
  KS_GPU(DeviceProp) card = {};
  KS_RETURN_IF_ERROR(Check(KS_GPU(GetDeviceProperties)(&card, index), "describing the device"));
  const int arch = card.major * 10 + card.minor;
  const int lanes = arch <= 80 ? 64 : 128;  // f32 units per multiprocessor.
  const double clock = 1e3 * Attribute(KS_GPU(DevAttrClockRate), index);
  const double memory_clock = 1e3 * Attribute(KS_GPU(DevAttrMemoryClockRate), index);
  return DeviceInfo{.backend = kBackend,
                    .id = StrCat(BackendName(kBackend), ":", index),
                    .name = card.name,
                    .arch = StrCat("sm_", arch),
                    .uuid = GpuUuid(std::as_bytes(std::span(card.uuid.bytes))),
                    .processors = card.multiProcessorCount,
                    .memory_bytes = static_cast<int64_t>(card.totalGlobalMem),
                    .cache_bytes = card.l2CacheSize,
                    .shared_memory_bytes = static_cast<int64_t>(card.sharedMemPerBlockOptin),
                    .f32_flops_per_second = 2.0 * lanes * card.multiProcessorCount * clock,
                    .bytes_per_second = 2 * memory_clock * card.memoryBusWidth / 8};
}

Status CheckPresent(int index) {
  const std::string_view backend = BackendName(kBackend);
  int driver = 0;
  (void)KS_GPU(DriverGetVersion)(&driver);
  if (driver == 0) return NotFound("no ", backend, " driver is installed");
  int count = 0;
  const Error error = KS_GPU(GetDeviceCount)(&count);
  if (error == KS_GPU(ErrorNoDevice) || error == KS_GPU(ErrorStubLibrary)) {
    return NotFound("the ", backend, " driver finds no device");
  }
  if (error != KS_GPU(Success)) {
    return FailedPrecondition("cannot use the ", backend, " driver (version ", driver,
                              "): ", KS_GPU(GetErrorString)(error));
  }
  if (index < count) return {};
  return NotFound("there is no ", backend, ":", index, "; the driver finds ", count, " device(s)");
}

Status LaunchNative(const void* kernel, const Grid& grid, NativeStream stream, void** arguments) {
  Attributes attributes = {};
  KS_ASSIGN_OR_RETURN(const cudaLaunchConfig_t config, Configure(kernel, grid, stream, attributes));
  return Check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

int ResidentClusters(const void* kernel, const Grid& grid) {
  Attributes attributes = {};
  const Result<cudaLaunchConfig_t> config = Configure(kernel, grid, nullptr, attributes);
  if (!config.ok()) return 0;
  int clusters = 0;
  const cudaError_t error = cudaOccupancyMaxActiveClusters(&clusters, kernel, &*config);
  return Check(error, "counting clusters").ok() ? clusters : 0;
}

std::string KernelSymbol(const void* kernel, NativeStream /*stream*/) {
  const char* symbol = nullptr;
  Ignore(cudaFuncGetName(&symbol, kernel));
  return symbol != nullptr ? symbol : "";
}

Result<int64_t> BytesFrom(void* device) {
  // Found through the runtime, so that the back end loads where there is no driver to link to.
  constexpr unsigned kCudaVersion = 12000;
  void* function = nullptr;
  Ignore(cudaGetDriverEntryPointByVersion("cuMemGetAddressRange", &function, kCudaVersion,
                                          cudaEnableDefault));
  if (function == nullptr) return Internal("the driver has no cuMemGetAddressRange");
  const auto address = reinterpret_cast<CUdeviceptr>(device);
  CUdeviceptr base = 0;
  size_t bytes = 0;
  const CUresult result =
      reinterpret_cast<decltype(&cuMemGetAddressRange)>(function)(&base, &bytes, address);
  if (result == CUDA_SUCCESS) return static_cast<int64_t>(base + bytes - address);
  return Internal("measuring an allocation: driver error ", static_cast<int>(result));
}

int CardOf(void* device) {
  cudaPointerAttributes attributes = {.device = -1};
  Ignore(cudaPointerGetAttributes(&attributes, device));
  return attributes.device;
}

}  // namespace kernelserve::gpu
