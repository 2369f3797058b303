// The GPU runtime's host interface. The portable sources reach it only through KS_GPU and
// vendor.h, so that they compile for CUDA, for HIP and for the emulator.
#pragma once

#include <string_view>

#include "kernels/core/device.h"

// KS_GPU(Malloc) is cudaMalloc.
#if defined(KS_EMULATOR)
#include "kernels/backends/emulator/runtime.h"
#define KS_GPU(name) ::kernelserve::emulator::name
#elif defined(__HIP__)
#include "kernels/backends/hip/runtime.h"
#define KS_GPU(name) hip##name
#else
#include <cuda_runtime.h>
#define KS_GPU(name) cuda##name
#endif

namespace kernelserve::gpu {

#if defined(KS_EMULATOR)
inline constexpr Backend kBackend = emulator::kBackend;
#elif defined(__HIP__)
inline constexpr Backend kBackend = Backend::kHip;
#else
inline constexpr Backend kBackend = Backend::kCuda;
#endif

using NativeStream = KS_GPU(Stream_t);
using Error = KS_GPU(Error_t);

// RESOURCE_EXHAUSTED when out of memory, else INTERNAL. `what` names the attempt.
Status Check(Error error, std::string_view what);

// For a call whose failure does not matter, so that it does not meet the next caller.
inline void Ignore(Error error) {
  if (error != KS_GPU(Success)) (void)KS_GPU(GetLastError)();
}

inline NativeStream Native(Stream* stream) { return static_cast<NativeStream>(stream->native()); }

}  // namespace kernelserve::gpu
