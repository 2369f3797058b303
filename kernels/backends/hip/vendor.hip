// What the GPU back end does differently on HIP. Not yet run on an AMD GPU.
#include <algorithm>
#include <limits>

#include "kernels/backends/gpu/vendor.h"

namespace kernelserve::gpu {

Status CheckPresent(int index) {
  int count = 0;
  const Error error = hipGetDeviceCount(&count);
  Ignore(error);
  // Which of these a machine without AMD's driver gives depends on the release.
  if (error == hipErrorNoDevice || error == hipErrorInvalidDevice) {
    return NotFound("the hip runtime finds no device");
  }
  if (error != hipSuccess) {
    return FailedPrecondition("cannot use the hip runtime: ", hipGetErrorString(error));
  }
  if (index < count) return {};
  return NotFound("there is no hip:", index, "; the runtime finds ", count, " device(s)");
}

Result<DeviceInfo> Describe(int index) {
  hipDeviceProp_t card = {};
  KS_RETURN_IF_ERROR(Check(hipGetDeviceProperties(&card, index), "describing the device"));
  const std::string target = card.gcnArchName;  // "gfx942:sramecc+:xnack-".
  const std::string arch = target.substr(0, target.find(':'));
  // HIP cannot compile for a card as it runs, and may abort at a launch that has no code for it.
  if (std::string_view("," KS_HIP_ARCHITECTURES ",").find("," + arch + ",") == std::string::npos) {
    return NotFound("hip:", index, " is a ", arch, ", and this build is for " KS_HIP_ARCHITECTURES,
                    "; add it to KERNELSERVE_HIP_ARCHITECTURES");
  }
  // AMD's are 16 characters of text, which rocminfo prints after the same prefix.
  hipUUID uuid = {};
  Ignore(hipDeviceGetUuid(&uuid, index));
  const std::string digits(uuid.bytes, std::find(uuid.bytes, std::end(uuid.bytes), '\0'));
  constexpr int kLanes = 64;  // f32 units per compute unit.
  const double clock = 1e3 * std::max(card.clockRate, 1);
  const double memory_clock = 1e3 * std::max(card.memoryClockRate, 1);
  return DeviceInfo{.backend = kBackend,
                    .id = StrCat(BackendName(kBackend), ":", index),
                    .name = card.name,
                    .arch = arch,
                    .uuid = digits.empty() ? "" : "GPU-" + digits,
                    .processors = card.multiProcessorCount,
                    .memory_bytes = static_cast<int64_t>(card.totalGlobalMem),
                    .cache_bytes = card.l2CacheSize,
                    .shared_memory_bytes = static_cast<int64_t>(card.sharedMemPerBlock),
                    .f32_flops_per_second = 2.0 * kLanes * card.multiProcessorCount * clock,
                    .bytes_per_second = 2 * memory_clock * std::max(card.memoryBusWidth, 64) / 8};
}

// HIP loads a file's kernels together, at the first launch of any.
void PreloadKernels(const DeviceInfo& /*device*/) {}

Status LaunchNative(const void* kernel, const Grid& grid, NativeStream stream, void** arguments) {
  if (grid.blocks * grid.threads > std::numeric_limits<uint32_t>::max()) {
    return ResourceExhausted("the problem needs ", grid.blocks * grid.threads,
                             " threads; a launch on HIP has 2^32-1");
  }
  return Check(hipLaunchKernel(kernel, dim3(grid.blocks), dim3(grid.threads), arguments,
                               grid.shared_bytes, stream),
               "launching a kernel");
}

std::string KernelSymbol(const void* kernel, NativeStream stream) {
  const char* symbol = hipKernelNameRefByPtr(kernel, stream);
  return symbol != nullptr ? symbol : "";
}

Result<int64_t> BytesFrom(void* device) {
  hipDeviceptr_t base = nullptr;
  size_t bytes = 0;
  KS_RETURN_IF_ERROR(
      Check(hipMemGetAddressRange(&base, &bytes, device), "measuring an allocation"));
  return static_cast<char*>(base) + bytes - static_cast<char*>(device);
}

int CardOf(void* device) {
  hipPointerAttribute_t attributes = {.device = -1};
  Ignore(hipPointerGetAttributes(&attributes, device));
  return attributes.device;
}

}  // namespace kernelserve::gpu
