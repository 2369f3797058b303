// Running steps on a GPU, where up to 32 lanes share a line.
#pragma once

#include <bit>

#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/pairformer/steps.h"
#include "kernels/lib/reduce/warp.cuh"

namespace kernelserve::pairformer {

inline constexpr int kMostLanes = 32;
static_assert(kRun == gpu::kPack);

struct LaneGroup : gpu::DeviceElements {
  int index;
  int count;

  __device__ float Sum(float value) const {
    for (int distance = count / 2; distance > 0; distance /= 2) {
      value += gpu::ShuffleXor<kMostLanes>(value, distance);
    }
    return value;
  }

  __device__ float Max(float value) const {
    for (int distance = count / 2; distance > 0; distance /= 2) {
      value = fmaxf(value, gpu::ShuffleXor<kMostLanes>(value, distance));
    }
    return value;
  }

  __device__ static Run LoadRun(TensorRef from, int64_t first, int length) {
    const gpu::Pack pack = gpu::LoadPack(from.data, from.dtype, first, length);
    Run run;
    for (int i = 0; i < kRun; ++i) run.values[i] = pack.values[i];
    return run;
  }

  __device__ static void StoreRun(TensorRef to, int64_t first, int length, const Run& run) {
    gpu::Pack pack;
    for (int i = 0; i < kRun; ++i) pack.values[i] = run.values[i];
    gpu::StorePack(to.data, to.dtype, first, length, pack);
  }
};

// Every lane has to take part in a sum, so those past the end write the last line again.
template <typename Work>
__global__ void RunLines(Work step, int lanes) {
  gpu::PdlBegin();
  const int64_t lines = step.lines.count();
  const LaneGroup group = {{}, static_cast<int>(threadIdx.x) % lanes, lanes};
  const int64_t per_block = blockDim.x / lanes;
  for (int64_t first = blockIdx.x * per_block; first < lines; first += gridDim.x * per_block) {
    const int64_t line = first + threadIdx.x / lanes;
    step(group, step.lines[line < lines ? line : lines - 1]);
  }
}

template <typename Work>
Status LaunchLines(const Work& step, bool pdl, Stream* stream) {
  const auto runs = std::min<uint64_t>(CeilDiv(step.lines.width, kRun), kMostLanes);
  const auto lanes = static_cast<int>(std::bit_floor(runs));
  return gpu::Launch(RunLines<Work>,
                     gpu::WithPdl(gpu::StridingGrid(step.lines.count() * lanes), pdl), stream, step,
                     lanes);
}

Status LaunchStep(const Step& any, bool pdl, Stream* stream);

}  // namespace kernelserve::pairformer
