// Opens a device by name. GPU back ends are libraries that load here, at run time, so the same
// program starts on a machine with no GPU, driver or CUDA.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "kernels/core/device.h"

namespace kernelserve {

// `name` is "cpu", "cuda", "cuda:N", "hip", "hip:N" or "auto": the first GPU if there is one,
// else the CPU, with the reason in `why_no_gpu`. A GPU that is there but fails to open is an
// error under "auto" too. Loading a back end adds its kernels to the global registry, so open
// devices before other threads read that. A build with tests also has the devices of
// emulator/models.h, which "auto" never chooses.
Result<std::unique_ptr<Device>> OpenDevice(std::string_view name,
                                           std::string* why_no_gpu = nullptr);

// What a GPU back end exports under kOpenGpuSymbol. NOT_FOUND means no such card or no driver.
using OpenGpuFn = void(int index, std::unique_ptr<Device>* device, Status* status);
inline constexpr const char* kOpenGpuSymbol = "KernelserveOpenGpu";

}  // namespace kernelserve
