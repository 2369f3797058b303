// For a few of a few, as in a router: a warp takes a row, and finds its next greatest key k times.
#pragma once

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/select/block.cuh"
#include "kernels/lib/select/rank_key.h"
#include "kernels/ops/topk/op.h"

namespace kernelserve::topk::short_rows {

using selection::kLanes;
inline constexpr int kThreads = 128;
inline constexpr int kRowsPerBlock = kThreads / kLanes;

// The loads and shuffles that a lane makes in turn.
inline int64_t Steps(const Params& p) { return p.k * (CeilDiv(p.length, kLanes) + 2); }

// One row, as seen by one of its lanes. Every lane calls each function.
struct Row {
  const Params& p;
  const void* x;
  int64_t first;
  int lane;

  __device__ float At(int64_t index) const { return gpu::LoadFloat(x, p.dtype, first + index); }

  // The greatest key below `bound`. There is one unless x changes meanwhile, as it can in memory
  // that a client shares; the search starts from the last element's least key to stay in the row.
  __device__ uint64_t NextKey(uint64_t bound) const {
    uint64_t best = selection::RankKey(-INFINITY, p.length - 1);
    for (int64_t i = lane; i < p.length; i += kLanes) {
      const uint64_t key = selection::RankKey(At(i), i);
      if (key < bound && key > best) best = key;
    }
    return gpu::LaneReduce<kLanes>(best, selection::Greater());
  }

  __device__ float SumOfAll(float greatest) const {
    float sum = 0;
    for (int64_t i = lane; i < p.length; i += kLanes) sum += expf(At(i) - greatest);
    return gpu::LaneSum<kLanes>(sum);
  }
};

// k is at most kLanes, so that each lane keeps one result.
static __global__ void __launch_bounds__(kThreads)
    RouteKernel(const Params p, const void* x, void* indices, void* values) {
  gpu::PdlBegin();
  for (int64_t turn = blockIdx.x; turn * kRowsPerBlock < p.rows; turn += gridDim.x) {
    // Lanes past the last row repeat it without storing, since a whole wave must shuffle.
    const int64_t index = turn * kRowsPerBlock + threadIdx.x / kLanes;
    const Row row = {p, x, min(index, p.rows - 1) * p.length,
                     static_cast<int>(threadIdx.x % kLanes)};
    float greatest = 0;
    float sum = 0;
    uint64_t key = ~uint64_t{0};
    uint64_t own = 0;
    for (int j = 0; j < p.k; ++j) {
      key = row.NextKey(key);
      if (j == 0) greatest = selection::ValueOf(key);
      sum += expf(selection::ValueOf(key) - greatest);
      if (j == row.lane) own = key;
    }
    if (p.value == Value::kSoftmaxOfRow) sum = row.SumOfAll(greatest);
    if (index >= p.rows || row.lane >= p.k) continue;
    const float element = row.At(selection::IndexOf(own));
    selection::StoreIndex(indices, p.index_dtype, index * p.k + row.lane, own);
    gpu::StoreFloat(values, p.value_dtype, index * p.k + row.lane,
                    p.value == Value::kElement ? element : expf(element - greatest) / sum);
  }
}

// A block for each row takes about as long as 64 steps. With many rows it is also eight times the
// threads.
inline bool Suits(const Params& p, const DeviceInfo& device) {
  return p.k <= kLanes && Steps(p) <= (p.rows > 8 * device.processors ? 160 : 64);
}

inline Plan MakePlan(const Params& p, const DeviceInfo& device, bool pdl) {
  constexpr double kSecondsPerStep = 3e-7;  // On a busy processor.
  constexpr int kRowsPerProcessor = 32;
  const int64_t waves = CeilDiv(p.rows, kRowsPerProcessor * device.processors);
  return {.estimated_seconds = static_cast<double>(waves * Steps(p)) * kSecondsPerStep,
          .launch = [=](const LaunchArgs& args) {
            return gpu::Launch(RouteKernel,
                               gpu::WithPdl(gpu::StridingGrid(p.rows * kLanes, kThreads), pdl),
                               args.stream, p, args.inputs[0], args.outputs[p.index_output],
                               args.outputs[p.value_output]);
          }};
}

}  // namespace kernelserve::topk::short_rows
