// HIP's runtime. Its names are CUDA's under another prefix, but for these.
#pragma once

#include <hip/hip_runtime.h>

// NOLINTBEGIN(readability-identifier-naming): KS_GPU makes these names.
#undef hipHostAllocMapped
// Coherent, so that kernels' atomics on an error word reach the host.
#define hipHostAllocMapped (hipHostMallocMapped | hipHostMallocCoherent)
#define hipHostAlloc hipHostMalloc
#define hipFreeHost hipHostFree
// NOLINTEND(readability-identifier-naming)
