// The GPU as a Device, and the entry point that OpenDevice looks up.
#include <algorithm>

#include "kernels/backends/gpu/gpu_stream.h"
#include "kernels/backends/gpu/preload.h"
#include "kernels/backends/gpu/runtime.h"
#include "kernels/backends/open_device.h"

namespace kernelserve::gpu {
namespace {

double Attribute(KS_GPU(DeviceAttr) attribute, int index) {
  int value = 0;
  (void)KS_GPU(DeviceGetAttribute)(&value, attribute, index);
  return std::max(value, 1);
}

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
                    .processors = card.multiProcessorCount,
                    .memory_bytes = static_cast<int64_t>(card.totalGlobalMem),
                    .cache_bytes = card.l2CacheSize,
                    .shared_memory_bytes = static_cast<int64_t>(card.sharedMemPerBlockOptin),
                    .f32_flops_per_second = 2.0 * lanes * card.multiProcessorCount * clock,
                    .bytes_per_second = 2 * memory_clock * card.memoryBusWidth / 8};
}

class GpuDevice final : public Device {
 public:
  GpuDevice(int index, DeviceInfo info) : index_(index), info_(std::move(info)) {}

  const DeviceInfo& info() const override { return info_; }

  Result<int64_t> FreeBytes() override {
    KS_RETURN_IF_ERROR(SelectDevice(index_));
    size_t free = 0;
    size_t total = 0;
    KS_RETURN_IF_ERROR(Check(KS_GPU(MemGetInfo)(&free, &total), "measuring free memory"));
    return static_cast<int64_t>(free);
  }

  Result<Memory> Allocate(int64_t bytes) override {
    KS_RETURN_IF_ERROR(SelectDevice(index_));
    void* data = nullptr;
    KS_RETURN_IF_ERROR(Check(KS_GPU(Malloc)(&data, std::max<int64_t>(bytes, 1)),
                             StrCat("allocating ", bytes, " bytes on ", info_.id)));
    return Memory(data, [index = index_](void* memory) {
      if (SelectDevice(index).ok()) (void)KS_GPU(Free)(memory);
    });
  }

  Result<Memory> AllocatePinned(int64_t bytes) override {
    KS_RETURN_IF_ERROR(SelectDevice(index_));
    void* data = nullptr;
    KS_RETURN_IF_ERROR(
        Check(KS_GPU(HostAlloc)(&data, std::max<int64_t>(bytes, 1), KS_GPU(HostAllocMapped)),
              StrCat("pinning ", bytes, " bytes")));
    return Memory(data, [index = index_](void* memory) {
      if (SelectDevice(index).ok()) (void)KS_GPU(FreeHost)(memory);
    });
  }

  Result<std::unique_ptr<Stream>> CreateStream() override { return MakeStream(index_); }

  Result<std::unique_ptr<Event>> CreateEvent() override { return MakeEvent(index_); }

 private:
  int index_;
  DeviceInfo info_;
};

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

Result<std::unique_ptr<Device>> Open(int index) {
  KS_RETURN_IF_ERROR(CheckPresent(index));
  KS_RETURN_IF_ERROR(SelectDevice(index));
  KS_ASSIGN_OR_RETURN(DeviceInfo info, Describe(index));
  PreloadKernels(info);
  return std::make_unique<GpuDevice>(index, std::move(info));
}

}  // namespace

extern "C" OpenGpuFn KernelserveOpenGpu;

extern "C" void KernelserveOpenGpu(int index, std::unique_ptr<Device>* device, Status* status) {
  Result<std::unique_ptr<Device>> opened = Open(index);
  *status = opened.status();
  if (opened.ok()) *device = *std::move(opened);
}

}  // namespace kernelserve::gpu
