// What only CUDA's runtime can say about a launch.
#pragma once

#include "kernels/backends/gpu/launch.cuh"

namespace kernelserve::gpu {

// How many of the grid's clusters the current device can run at once; 0 if it will not say.
int ResidentClusters(const void* kernel, const Grid& grid);

}  // namespace kernelserve::gpu
