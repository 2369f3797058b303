// A back end whose every card is the CPU under a card's name and UUID.
#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/open_device.h"

namespace kernelserve {

extern "C" OpenGpuFn KernelserveOpenGpu;

void KernelserveOpenGpu(int index, std::unique_ptr<Device>* device, Status* /*status*/) {
  *device = MakeCpuDevice();
  auto& info = const_cast<DeviceInfo&>((*device)->info());
  info.id = StrCat("cuda:", index);
  info.name = R"(Stand-in "card")";
  info.uuid = StrCat("GPU-stand-in-", index);
}

}  // namespace kernelserve
