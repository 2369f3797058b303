// Prefix sums over the threads of a block, whatever the width of a warp.
#pragma once

namespace kernelserve::gpu {

// Sets sums[t], in shared memory, to the sum of the values of threads 0 to t. Every thread of a
// block of kThreads must call.
template <typename T, int kThreads>
__device__ void BlockPrefixSums(T value, T (&sums)[kThreads]) {
  const int thread = threadIdx.x;
  sums[thread] = value;
  __syncthreads();
  for (int distance = 1; distance < kThreads; distance *= 2) {
    if (thread >= distance) value = value + sums[thread - distance];
    __syncthreads();
    sums[thread] = value;
    __syncthreads();
  }
}

}  // namespace kernelserve::gpu
