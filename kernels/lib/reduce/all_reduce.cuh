// Reductions across threads, after which each of them has the result.
#pragma once

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/reduce/shape.h"
#include "kernels/lib/reduce/state.h"
#include "kernels/lib/reduce/warp.cuh"

namespace kernelserve::reduction {

using gpu::kPack;
using gpu::Pack;

// Whether data that a kernel moves should stay in the caches.
enum class Cache : uint8_t { kKeep, kEvictFirst };

__device__ inline int Log2(int power_of_two) { return __ffs(power_of_two) - 1; }

// This thread's number in its group. Groups are neighbouring threads, a power of two of them.
__device__ inline int GroupLane(int threads) {
  return static_cast<int>(threadIdx.x) & (threads - 1);
}

// Over each group of `threads`. Every thread of the block must call.
template <typename Op>
__device__ float GroupAllReduce(float value, int threads) {
  constexpr int kLanes = 32;
  __shared__ float of_warp[kMaxThreads / kLanes];
  const auto butterfly = [&](int lanes, int max_lanes) {
#pragma unroll
    for (int distance = max_lanes / 2; distance > 0; distance /= 2) {
      const float other = gpu::ShuffleXor<kLanes>(value, distance);
      if (distance < lanes) value = Op::Combine(value, other);
    }
  };
  butterfly(threads, kLanes);
  if (threads <= kLanes) return value;
  const int warp = static_cast<int>(threadIdx.x) / kLanes;
  const int warps = threads / kLanes;
  __syncthreads();
  if (GroupLane(kLanes) == 0) of_warp[warp] = value;
  __syncthreads();
  value = of_warp[(warp & -warps) + GroupLane(warps)];
  butterfly(warps, kMaxThreads / kLanes);
  return value;
}

// These merge each of a thread's states with those of other threads. all_reduce(op, values) must
// reduce each element of an array of floats over those threads.
template <typename Op, typename AllReduce>
__device__ void MergeThreads(Scalar<Op> (&states)[1], const AllReduce& all_reduce) {
  float value[] = {states[0].value};
  all_reduce(Op(), value);
  states[0].value = value[0];
}

template <typename AllReduce>
__device__ void MergeThreads(Welford (&states)[1], const AllReduce& all_reduce) {
  const Welford own = states[0];
  float sum_and_count[] = {own.mean * own.count, own.count};
  all_reduce(Sum(), sum_and_count);
  const float mean = sum_and_count[0] / fmaxf(sum_and_count[1], 1);
  float m2[] = {own.m2 + own.count * (own.mean - mean) * (own.mean - mean)};
  all_reduce(Sum(), m2);
  states[0] = {mean, m2[0], sum_and_count[1]};
}

template <int N, typename AllReduce>
__device__ void MergeThreads(OnlineSoftmax (&states)[N], const AllReduce& all_reduce) {
  float row_max[N];
  float row_sum[N];
#pragma unroll
  for (int i = 0; i < N; ++i) row_max[i] = states[i].row_max;
  all_reduce(Max(), row_max);
#pragma unroll
  for (int i = 0; i < N; ++i) row_sum[i] = states[i].RescaledSum(row_max[i]);
  all_reduce(Sum(), row_sum);
#pragma unroll
  for (int i = 0; i < N; ++i) states[i] = {row_max[i], row_sum[i]};
}

}  // namespace kernelserve::reduction
