// Programmatic dependent launch for a kernel that has nothing to fetch ahead.
#pragma once

#include "kernels/backends/gpu/launch.cuh"

namespace kernelserve::gpu {

// `supported` comes from SupportsPdl. The kernel must start with PdlBegin.
inline Grid WithPdl(Grid grid, bool supported) {
  grid.pdl = supported;
  return grid;
}

__device__ inline void PdlBegin() {
  PdlLaunchDependents();
  PdlWait();
}

}  // namespace kernelserve::gpu
