// The GPU runtime's host interface. The portable sources reach it only through KS_GPU, which
// leaves this file as the one place that knows the vendor.
#pragma once

#include <cuda_runtime.h>

#include <string_view>

#include "kernels/core/device.h"

// KS_GPU(Malloc) is cudaMalloc.
#define KS_GPU(name) cuda##name

namespace kernelserve::gpu {

inline constexpr Backend kBackend = Backend::kCuda;
using NativeStream = KS_GPU(Stream_t);
using Error = KS_GPU(Error_t);

// RESOURCE_EXHAUSTED when out of memory, else INTERNAL. `what` names the attempt.
Status Check(Error error, std::string_view what);

inline NativeStream Native(Stream* stream) { return static_cast<NativeStream>(stream->native()); }

}  // namespace kernelserve::gpu
