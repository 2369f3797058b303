#include "tests/backends/probes/probes.h"

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/reduce/warp.cuh"

namespace kernelserve::gpu {
namespace {

__device__ float RunThread(Probe probe, float* out) {
  __shared__ float cells[kProbeThreads];
  auto* dynamic = DynamicShared<float>();
  const unsigned thread = threadIdx.x;
  const auto number = static_cast<float>(thread);
  switch (probe) {
    case Probe::kNeighbour:
    case Probe::kNeighbourWithoutBarrier:
      cells[thread] = number;
      if (probe == Probe::kNeighbour) __syncthreads();
      return cells[thread ^ 64];
    case Probe::kUnwrittenShared:
      return fmaxf(std::exchange(cells[thread], 1), std::exchange(dynamic[thread], 1));
    case Probe::kDynamicOverrun:
      return dynamic[thread + 1] = 0;
    case Probe::kMisalignedVector:
      return reinterpret_cast<const float4*>(out + 1)->x;
    case Probe::kDivergentShuffle: {
      const float sum = thread % 2 == 0 ? LaneSum<4>(number) : 0;
      __syncthreads();
      return sum;
    }
    case Probe::kGroupSum:
      return LaneSum<32>(number);
    case Probe::kWaveWidth:
      return static_cast<float>(warpSize);
  }
  return 0;
}

__global__ void ProbeKernel(Probe probe, float* out) {
  out[GlobalThread()] = RunThread(probe, out);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) RunProbeFn KernelserveRunProbe;

extern "C" void KernelserveRunProbe(Probe probe, Stream* stream, float* out, Status* status) {
  *status = Launch(ProbeKernel, {kProbeBlocks, kProbeThreads, kProbeThreads * sizeof(float)},
                   stream, probe, out);
}

}  // namespace kernelserve::gpu
