// For a router in a decoding step, where only latency counts: a block takes a short row, and each
// thread counts the keys that are greater than its own.
#pragma once

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/select/block.cuh"
#include "kernels/lib/select/count_greater.h"
#include "kernels/lib/select/rank_key.h"
#include "kernels/ops/topk/op.h"

namespace kernelserve::topk::few_rows {

using selection::kLanes;
inline constexpr int kMaxLength = 256;
inline constexpr int kRun = 64;  // The threads are whole runs, and so whole waves.

static __global__ void __launch_bounds__(kMaxLength)
    RankKernel(const Params p, const void* x, void* indices, void* values) {
  __shared__ uint64_t keys[kMaxLength];
  __shared__ float sorted[kMaxLength];
  gpu::PdlBegin();
  const auto own = static_cast<int>(threadIdx.x);
  const bool present = own < p.length;
  const float element = present ? gpu::LoadFloat(x, p.dtype, blockIdx.x * p.length + own) : 0;
  const uint64_t key = keys[own] = present ? selection::RankKey(element, own) : 0;
  __syncthreads();
  int rank = 0;
  for (int first = 0; first < p.length; first += kRun) {
    rank += selection::CountGreater(keys + first, kRun, key);
  }
  if (present) sorted[rank] = element;
  __syncthreads();
  float sum = 0;
  for (int i = own % kLanes; i < (p.value == Value::kSoftmaxOfRow ? p.length : p.k); i += kLanes) {
    sum += expf(sorted[i] - sorted[0]);
  }
  sum = gpu::LaneSum<kLanes>(sum);
  if (rank >= p.k) return;
  selection::StoreIndex(indices, p.index_dtype, blockIdx.x * p.k + rank, key);
  gpu::StoreFloat(values, p.value_dtype, blockIdx.x * p.k + rank,
                  p.value == Value::kElement ? element : expf(element - sorted[0]) / sum);
}

inline bool Suits(const Params& p, const DeviceInfo& device) {
  return p.length <= kMaxLength && p.rows <= device.processors;
}

inline Plan MakePlan(const Params& p, bool pdl) {
  constexpr double kSeconds = 5e-6;
  const gpu::Grid grid = {
      .blocks = p.rows, .threads = RoundUp(static_cast<int>(p.length), kRun), .pdl = pdl};
  return {.estimated_seconds = kSeconds, .launch = [=](const LaunchArgs& args) {
            return gpu::Launch(RankKernel, grid, args.stream, p, args.inputs[0],
                               args.outputs[p.index_output], args.outputs[p.value_output]);
          }};
}

}  // namespace kernelserve::topk::few_rows
