// What a block of kThreads does together, for the selection kernels. Every thread must call.
#pragma once

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/reduce/warp.cuh"

namespace kernelserve::selection {

inline constexpr int kThreads = 256;
inline constexpr int kLanes = 32;  // Of a warp here, which is half of a wave on AMD's cards.
inline constexpr int kWarps = kThreads / kLanes;

__device__ inline int Thread() { return static_cast<int>(threadIdx.x); }

struct Greater {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Each thread gets the result for each of the N values.
template <typename T, int N, typename Combine>
__device__ void BlockReduceEach(T (&values)[N], Combine combine) {
  __shared__ T of_warp[N][kWarps];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = gpu::LaneReduce<kLanes>(values[i], combine);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (Thread() % kLanes == 0) of_warp[i][Thread() / kLanes] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = of_warp[i][Thread() % kWarps];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = gpu::LaneReduce<kWarps>(values[i], combine);
}

template <typename T, typename Combine>
__device__ T BlockReduce(T value, Combine combine) {
  T values[] = {value};
  BlockReduceEach(values, combine);
  return values[0];
}

template <typename T>
__device__ T BlockSum(T value) {
  return BlockReduce(value, [](T a, T b) { return a + b; });
}

struct Prefix {
  uint64_t before = 0;  // The sum over the threads with lower numbers.
  uint64_t total = 0;
};

__device__ inline Prefix BlockPrefix(uint64_t value) {
  __shared__ uint64_t of_warp[kWarps];
  Prefix prefix;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const uint64_t other = gpu::ShuffleXor<kLanes>(value, distance);
    if ((Thread() & distance) != 0) prefix.before += other;
    value += other;
  }
  if (Thread() % kLanes == 0) of_warp[Thread() / kLanes] = value;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < Thread() / kLanes) prefix.before += of_warp[warp];
    prefix.total += of_warp[warp];
  }
  __syncthreads();
  return prefix;
}

// How many rows a launch takes at once, so that their workspace stays modest.
inline int64_t RowsAtOnce(int64_t rows, int64_t bytes_per_row, const PlanOptions& options) {
  constexpr int64_t kModestBytes = 256 << 20;
  const int64_t most =
      std::min(options.workspace_limit, kModestBytes) / std::max<int64_t>(bytes_per_row, 1);
  return std::max<int64_t>(std::min(rows, most), 1);
}

}  // namespace kernelserve::selection
