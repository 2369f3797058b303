// The GPU as a Device, and the entry point that OpenDevice looks up.
#include <algorithm>

#include "kernels/backends/borrow_stream.h"
#include "kernels/backends/gpu/gpu_stream.h"
#include "kernels/backends/gpu/ipc.h"
#include "kernels/backends/gpu/vendor.h"
#include "kernels/backends/open_device.h"

namespace kernelserve::gpu {
namespace {

// Pools free idle blocks on a thread of their own, at any time.
template <typename Free>
void FreeOn(int index, const Free& free) {
  if (SelectDevice(index).ok()) Ignore(BesideCaptures(free));
}

class GpuDevice final : public StreamBorrower {
 public:
  GpuDevice(int index, DeviceInfo info) : index_(index), info_(std::move(info)), foreign_(index) {}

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
      FreeOn(index, [&] { return KS_GPU(Free)(memory); });
    });
  }

  Result<Memory> AllocatePinned(int64_t bytes) override {
    KS_RETURN_IF_ERROR(SelectDevice(index_));
    void* data = nullptr;
    KS_RETURN_IF_ERROR(
        Check(KS_GPU(HostAlloc)(&data, std::max<int64_t>(bytes, 1), KS_GPU(HostAllocMapped)),
              StrCat("pinning ", bytes, " bytes")));
    return Memory(data, [index = index_](void* memory) {
      FreeOn(index, [&] { return KS_GPU(FreeHost)(memory); });
    });
  }

  Result<Memory> Pin(void* host, int64_t bytes) override {
    if (bytes == 0) return Device::Pin(host, bytes);
    KS_RETURN_IF_ERROR(SelectDevice(index_));
    KS_RETURN_IF_ERROR(Check(KS_GPU(HostRegister)(host, bytes, KS_GPU(HostRegisterDefault)),
                             StrCat("pinning ", bytes, " bytes")));
    return Memory(host, [index = index_](void* memory) {
      if (SelectDevice(index).ok()) Ignore(KS_GPU(HostUnregister)(memory));
    });
  }

  Result<ForeignMemory> OpenIpcHandle(std::string_view handle) override {
    return foreign_.Open(handle);
  }

  Result<std::unique_ptr<Stream>> CreateStream() override { return MakeStream(index_, info_); }

  std::unique_ptr<Stream> Borrow(void* native) override {
    return BorrowStream(index_, info_, native);
  }

  Result<std::unique_ptr<Event>> CreateEvent() override { return MakeEvent(index_); }

 private:
  int index_;
  DeviceInfo info_;
  IpcMappings foreign_;
};

Result<std::unique_ptr<Device>> Open(int index) {
  KS_RETURN_IF_ERROR(CheckPresent(index));
  KS_RETURN_IF_ERROR(SelectDevice(index));
  KS_ASSIGN_OR_RETURN(DeviceInfo info, Describe(index));
  PreloadKernels(info);
  return std::make_unique<GpuDevice>(index, std::move(info));
}

}  // namespace

extern "C" __attribute__((visibility("default"))) OpenGpuFn KernelserveOpenGpu;

extern "C" void KernelserveOpenGpu(int index, std::unique_ptr<Device>* device, Status* status) {
  Result<std::unique_ptr<Device>> opened = Open(index);
  *status = opened.status();
  if (opened.ok()) *device = *std::move(opened);
}

}  // namespace kernelserve::gpu
