// Programmatic dependent launch (Grid::pdl) for portable kernels, which may have been compiled for
// a card that lacks it.
#pragma once

#include "kernels/backends/gpu/runtime.h"
#include "kernels/core/device.h"

namespace kernelserve::gpu {

// Whether `device` runs code in which PdlWait does wait. Static, as files are compiled
// for different targets.
static inline bool SupportsPdl([[maybe_unused]] const DeviceInfo& device) {
#ifdef __CUDA_ARCH_LIST__
  for (const int arch : {__CUDA_ARCH_LIST__}) {
    if (arch == 900) return device.arch == "sm_90";
  }
#endif
  return false;
}

// Lets a kernel that follows with Grid::pdl begin. Does nothing before sm_90.
__device__ inline void PdlLaunchDependents() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the kernel before this one has ended, and its writes are visible.
__device__ inline void PdlWait() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace kernelserve::gpu
