#pragma once

#include <memory>

#include "kernels/core/device.h"

namespace kernelserve::gpu {

// The runtime keeps a current device per thread, and any thread may call, so each entry point
// selects its own.
Status SelectDevice(int index);

Result<std::unique_ptr<Stream>> MakeStream(int device, const DeviceInfo& info);
std::unique_ptr<Stream> BorrowStream(int device, const DeviceInfo& info, void* native);
Result<std::unique_ptr<Event>> MakeEvent(int device);

}  // namespace kernelserve::gpu
