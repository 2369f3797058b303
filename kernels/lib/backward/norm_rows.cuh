// What the GPU kernels of NormBackward share. A thread keeps the same columns for all its rows, so
// the sums for the weight and the bias stay in its registers until the block ends.
#pragma once

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/backward/primitives.h"
#include "kernels/lib/gpu/pack.cuh"

namespace kernelserve::backward::norm {

using gpu::kPack;
using gpu::Pack;

inline constexpr int kPacks = 2;  // Of a row, in each thread.
inline constexpr int kMostThreads = NormBackward::kWidestInOnePass / (kPacks * kPack);

__device__ __forceinline__ gpu::PackBits Fetch(const Tensor& matrix, int64_t row, int64_t column,
                                               int count) {
  return gpu::FetchPack(matrix.tensor.data, matrix.tensor.dtype, matrix.At(row, column), count);
}

__device__ __forceinline__ Pack Load(const Tensor& matrix, int64_t row, int64_t column, int count) {
  return gpu::DecodePack(Fetch(matrix, row, column, count), matrix.tensor.dtype);
}

__device__ __forceinline__ Pack Weights(const NormBackward& p, int64_t column, int count) {
  return p.weight.present() ? Load(p.weight, 0, column, count) : Pack{{1, 1, 1, 1, 1, 1, 1, 1}};
}

// Writes the block's row of `out`: the sums of the threads that have the same columns.
__device__ __forceinline__ void StoreSums(const Tensor& out, int64_t part, int64_t column,
                                          int count, int lanes, Pack sums) {
  __shared__ float of_threads[kPack][kMostThreads];
  if (!out.present()) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPack; ++i) of_threads[i][threadIdx.x] = sums.values[i];
  __syncthreads();
  // A tree, since one chain of hundreds of terms would round more than PyTorch's sum does.
#pragma unroll 1
  for (unsigned half = blockDim.x / 2; half >= static_cast<unsigned>(lanes); half /= 2) {
    if (threadIdx.x < half) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        sums.values[i] += of_threads[i][threadIdx.x + half];
        of_threads[i][threadIdx.x] = sums.values[i];
      }
    }
    __syncthreads();
  }
  if (static_cast<int>(threadIdx.x) >= lanes) return;
  gpu::StorePack(out.tensor.data, DType::kF32, out.At(part, column), count, sums);
}

}  // namespace kernelserve::backward::norm
