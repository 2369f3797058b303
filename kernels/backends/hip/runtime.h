// HIP's runtime. Its names are CUDA's under another prefix, but for these.
#pragma once

#include <hip/hip_runtime.h>

// NOLINTBEGIN(readability-identifier-naming): KS_GPU makes these names.
#undef hipHostAllocMapped
// Coherent, so that kernels' atomics on an error word reach the host.
#define hipHostAllocMapped (hipHostMallocMapped | hipHostMallocCoherent)
#define hipHostAlloc hipHostMalloc
#define hipFreeHost hipHostFree

// Old headers build barriers on this function, which new device libraries have dropped.
#if HIP_VERSION_MAJOR == 5 && HIP_VERSION_MINOR <= 2 && __clang_major__ > 15
extern "C" __device__ __attribute__((always_inline)) void __atomic_work_item_fence(
    __cl_mem_fence_flags /*flags*/, __memory_order order, __memory_scope scope) {
  if (scope != __memory_scope_work_group) {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
  } else if (order == __memory_order_release) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  } else if (order == __memory_order_acquire) {
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  } else {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
  }
}
#endif
// NOLINTEND(readability-identifier-naming)

// AMD's kernel parameters already lie in constant memory.
#ifndef __grid_constant__
#define __grid_constant__
#endif
