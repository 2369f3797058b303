#pragma once

#include <memory>

#include "kernels/backends/gpu/runtime.h"
#include "kernels/core/device.h"

namespace kernelserve::gpu {

// The runtime keeps a current device per thread, and any thread may call, so each entry point
// selects its own.
Status SelectDevice(int index);

// For a call that touches no captured stream, but that would still spoil a graph which the host
// program is capturing in the global mode, as PyTorch does, unless this thread opts out.
template <typename Call>
Error BesideCaptures(const Call& call) {
#ifdef KS_EMULATOR
  return call();
#else
  KS_GPU(StreamCaptureMode) mode = KS_GPU(StreamCaptureModeRelaxed);
  Ignore(KS_GPU(ThreadExchangeStreamCaptureMode)(&mode));
  const Error error = call();
  Ignore(KS_GPU(ThreadExchangeStreamCaptureMode)(&mode));
  return error;
#endif
}

Result<std::unique_ptr<Stream>> MakeStream(int device, const DeviceInfo& info);
std::unique_ptr<Stream> BorrowStream(int device, const DeviceInfo& info, void* native);
Result<std::unique_ptr<Event>> MakeEvent(int device);

}  // namespace kernelserve::gpu
