// The primitives on any GPU.
#include <algorithm>
#include <functional>

#include "kernels/lib/backward/norm.cuh"
#include "kernels/lib/backward/sequence.h"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/pairformer/gpu_lanes.cuh"

namespace kernelserve::backward {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = 64;  // Of the squares that are transposed.

__global__ void __launch_bounds__(kThreads)
    TransposeRowsKernel(const Transpose p, int64_t squares) {
  __shared__ float square[kSide][kSide + 1];
  constexpr int kPacks = kSide / gpu::kPack;
  const int64_t across = CeilDiv(p.in.width(), kSide);
  const int offset = static_cast<int>(threadIdx.x) % kPacks * gpu::kPack;
  for (int64_t index = blockIdx.x; index < squares; index += gridDim.x) {
    const int64_t top = index / across * kSide;
    const int64_t left = index % across * kSide;
#pragma unroll
    for (int first = 0; first < kSide; first += kThreads / kPacks) {
      const int i = first + static_cast<int>(threadIdx.x) / kPacks;
      const int count = top + i < p.in.rows() ? gpu::PackCount(p.in.width() - left - offset) : 0;
      const gpu::Pack pack = norm::Load(p.in, top + i, left + offset, count);
#pragma unroll
      for (int j = 0; j < gpu::kPack; ++j) square[i][offset + j] = pack.values[j];
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kSide; first += kThreads / kPacks) {
      const int j = first + static_cast<int>(threadIdx.x) / kPacks;
      const int count = left + j < p.in.width() ? gpu::PackCount(p.in.rows() - top - offset) : 0;
      gpu::Pack pack;
#pragma unroll
      for (int i = 0; i < gpu::kPack; ++i) pack.values[i] = square[offset + i][j];
      gpu::StorePack(p.out.tensor.data, p.out.tensor.dtype, p.out.At(left + j, top + offset), count,
                     pack);
    }
    __syncthreads();
  }
}

// Up to 32 neighbouring lanes share the rows of a run, in the same pack of columns.
__global__ void __launch_bounds__(kThreads) SumRowsKernel(const SumRows p, int lanes) {
  const pairformer::LaneGroup group = {{}, static_cast<int>(threadIdx.x) % lanes, lanes};
  const int64_t packs = CeilDiv(p.in.width(), gpu::kPack);
  const int64_t tasks = p.out.rows() * packs;
  const int64_t run = CeilDiv(p.in.rows(), p.out.rows());
  const int64_t per_block = kThreads / lanes;
  for (int64_t first = blockIdx.x * per_block; first < tasks; first += gridDim.x * per_block) {
    const int64_t task = first + threadIdx.x / lanes;
    const int64_t part = task / packs;
    const int64_t column = task % packs * gpu::kPack;
    const int count = task < tasks ? gpu::PackCount(p.in.width() - column) : 0;
    const int64_t end = (part + 1) * run < p.in.rows() ? (part + 1) * run : p.in.rows();
    gpu::Pack sums = {};
#pragma unroll 2
    for (int64_t row = part * run + group.index; row < end; row += lanes) {
      const gpu::Pack pack = norm::Load(p.in, row, column, count);
#pragma unroll
      for (int i = 0; i < gpu::kPack; ++i) sums.values[i] += pack.values[i];
    }
    const int written = group.index == 0 ? count : 0;
    const gpu::Pack before = norm::Load(p.out, part, column, p.accumulate ? written : 0);
#pragma unroll
    for (int i = 0; i < gpu::kPack; ++i) {
      sums.values[i] = group.Sum(sums.values[i]) + before.values[i];
    }
    gpu::StorePack(p.out.tensor.data, DType::kF32, p.out.At(part, column), written, sums);
  }
}

Status LaunchPrimitive(const pairformer::Step& step, Stream* stream) {
  return pairformer::LaunchStep(step, false, stream);
}

Status LaunchPrimitive(const GateBackward& step, Stream* stream) {
  return pairformer::LaunchLines(step, false, stream);
}

Status LaunchPrimitive(const SoftmaxBackward& step, Stream* stream) {
  return pairformer::LaunchLines(step, false, stream);
}

Status LaunchPrimitive(const Transpose& p, Stream* stream) {
  const int64_t squares = CeilDiv(p.in.rows(), kSide) * CeilDiv(p.in.width(), kSide);
  return gpu::Launch(TransposeRowsKernel, gpu::StridingGrid(squares * kThreads, kThreads), stream,
                     p, squares);
}

Status LaunchPrimitive(const SumRows& p, Stream* stream) {
  // A lane takes four rows or more, so that its shuffles cost little beside its loads.
  const int64_t run = CeilDiv(p.in.rows(), p.out.rows());
  const auto lanes = static_cast<int>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(run / 4, 1, pairformer::kMostLanes)));
  const int64_t tasks = p.out.rows() * CeilDiv(p.in.width(), gpu::kPack);
  return gpu::Launch(SumRowsKernel, gpu::StridingGrid(tasks * lanes, kThreads), stream, p, lanes);
}

Status LaunchPrimitive(const NormBackward& p, Stream* stream) { return norm::Launch(p, stream); }

const bool kRegistered = std::ranges::all_of(SequenceOps(), [](const SequenceOp& op) {
  return gpu::RegisterPortableKernel(
      op.name, op.doc, std::bind_front(Sequence::MakePlan, op.body, Runner{RunOnGpu}));
});

}  // namespace

Status RunOnGpu(const LaunchArgs& args, const Primitive& primitive) {
  return std::visit([&](const auto& work) { return LaunchPrimitive(work, args.stream); },
                    primitive);
}

}  // namespace kernelserve::backward
