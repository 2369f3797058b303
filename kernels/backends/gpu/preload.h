// CUDA loads each kernel at its first launch. That waits for running kernels, and adds up to a few
// milliseconds to the launch's time. Its own switch for eager loading would load all of cuBLASLt
// too.
#pragma once

#include "kernels/core/device.h"

namespace kernelserve::gpu {

// Loads this library's kernels on `device`, which must be the current one.
// Does nothing if the user has set CUDA_MODULE_LOADING, or if the build did not target the card:
// the driver would then have to compile every kernel before the first could run.
void PreloadKernels(const DeviceInfo& device);

}  // namespace kernelserve::gpu
