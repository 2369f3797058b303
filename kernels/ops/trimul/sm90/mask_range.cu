// Finds the mask's magnitude, so that any mask can be scaled to keep a and b within f16.
#include "kernels/backends/gpu/elements.cuh"
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/ops/trimul/sm90/passes.h"

namespace kernelserve::trimul {
namespace {

using sm90::kWarpSize;
constexpr int kThreads = kWarpSize * kWarpSize;

// A slot for each block, so nothing needs clearing first. NaN and Inf do not count.
__global__ void __launch_bounds__(kThreads)
    MaskMaxima(const void* mask, DType dtype, int64_t count, float* maxima) {
  __shared__ float by_warp[kWarpSize];
  sm90::PdlLaunchDependents();
  float largest = 0;
#pragma unroll 4
  for (int64_t i = gpu::GlobalThread(); i < count; i += kMaskSlots * kThreads) {
    const float magnitude = fabsf(gpu::LoadFloat(mask, dtype, i));
    largest = fmaxf(largest, isfinite(magnitude) ? magnitude : 0);
  }
  largest = gpu::LaneMax<kWarpSize>(largest);
  if (sm90::LaneIndex() == 0) by_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  largest = gpu::LaneMax<kWarpSize>(by_warp[sm90::LaneIndex()]);
  if (threadIdx.x == 0) maxima[blockIdx.x] = largest;
}

}  // namespace

Status MeasureMask(const Context& context) {
  const int64_t pairs = context.params.batch * context.params.n * context.params.n;
  return gpu::Launch(MaskMaxima, {.blocks = kMaskSlots, .threads = kThreads}, context.stream,
                     context.mask, context.mask_dtype, pairs, context.mask_maxima);
}

}  // namespace kernelserve::trimul
