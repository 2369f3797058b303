// A back end whose every card is the CPU under a card's name and UUID.
#include <cstdlib>

#include "kernels/backends/compare.h"
#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/open_device.h"
#include "kernels/core/registry.h"

namespace kernelserve {
namespace {

// Makes the card an untried kind, with a `copy` that works and a preferred one that crashes.
void AddTunedKernels(DeviceInfo& info) {
  Kernel kernel = *Registry::Global().Kernels("copy", info).front();
  kernel.backend = info.backend = Backend::kCuda;
  info.arch = "sm_86";
  kernel.name = "copy.sound";
  kernel.priority = kVendorPriority;
  RegisterKernel(kernel);
  kernel.name = "copy.crashing";
  kernel.priority = kTunedPriority;
  kernel.plan = [](const Problem&, const DeviceInfo&, const PlanOptions&) -> Result<Plan> {
    return Plan{.launch = [](const LaunchArgs&) -> Status { std::abort(); }};
  };
  RegisterKernel(kernel);
  RegisterCompare(Backend::kCuda, [](Stream& stream, const Comparison& comparison) {
    return Compare(Backend::kCpu, stream, comparison);
  });
}

}  // namespace

extern "C" OpenGpuFn KernelserveOpenGpu;

void KernelserveOpenGpu(int index, std::unique_ptr<Device>* device, Status* /*status*/) {
  *device = MakeCpuDevice();
  auto& info = const_cast<DeviceInfo&>((*device)->info());
  info.id = StrCat("cuda:", index);
  info.name = R"(Stand-in "card")";
  info.uuid = StrCat("GPU-stand-in-", index);
  if (std::getenv("STAND_IN_TUNED_KERNELS") != nullptr) AddTunedKernels(info);
}

}  // namespace kernelserve
