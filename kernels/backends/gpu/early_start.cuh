// Grid::early_start for portable kernels, which may have been compiled for a card that lacks it.
#pragma once

#include "kernels/core/device.h"

namespace kernelserve::gpu {

// Whether `device` runs code in which WaitIfStartedEarly does wait. Static, as files are compiled
// for different targets.
static inline bool CanStartEarly([[maybe_unused]] const DeviceInfo& device) {
#ifdef __CUDA_ARCH_LIST__
  for (const int arch : {__CUDA_ARCH_LIST__}) {
    if (arch == 900) return device.arch == "sm_90";
  }
#endif
  return false;
}

__device__ inline void WaitIfStartedEarly() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace kernelserve::gpu
