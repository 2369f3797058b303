// The packed weights of the passes around the core, and their products with 64 pairs that a
// warpgroup holds as PairRows does.
#pragma once

#include "kernels/lib/sm90/pair_rows.cuh"
#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/triangle_attention/sm90/passes.h"

namespace kernelserve::triangle_attention {

using gpu::BFloat16;

inline constexpr int kTilePairs = 64;
inline constexpr int kMaxChannels = 256;

// After this come the chunks of q, k, v, the gate and the output, in that order. Each matrix is
// swizzled tiles of 64 columns.
struct WeightHeader {
  BFloat16 bias_weight[kMaxHeads * kMaxChannels];
};

KS_HOST_DEVICE constexpr int ChunkBytes(int channels) { return kChunkWidth * channels * 2; }

__device__ inline void StoreWeight(BFloat16* matrix, int rows, int row, int column, float value) {
  constexpr int kBoxColumns = sm90::kRowBytes / 2;
  matrix[column / kBoxColumns * rows * kBoxColumns +
         sm90::SwizzledOffset(row, column % kBoxColumns / 8) / 2 + column % 8] =
      gpu::FromFloat<BFloat16>(value);
}

template <typename X, int kChannels>
__device__ void Normalize(uint32_t (&normal)[kChannels / 16][4],
                          const sm90::PairRows<X, kChannels>& x,
                          const sm90::NormTable<kChannels>& norm, float eps) {
  x.Normalize(normal, x.Measure(eps), norm);
#pragma unroll
  for (auto& fragment : normal) sm90::KeepInRegisters(fragment);
}

// sums (+)= fragments * weightsᵀ, on as many of a matrix's `rows` as `sums` has columns.
template <int kCount, int kSteps>
__device__ void IssueProduct(float (&sums)[kCount], const uint32_t (&fragments)[kSteps][4],
                             uint32_t weights, bool accumulate, int rows = 2 * kCount) {
  const sm90::KMajor tiles(weights);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    sm90::Mma<BFloat16>(sums, fragments[step],
                        tiles.Offset(step / 4 * rows * sm90::kRowBytes).KStep(step % 4),
                        accumulate || step > 0);
  }
}

template <int kCount, int kSteps>
__device__ void Multiply(float (&sums)[kCount], const uint32_t (&fragments)[kSteps][4],
                         uint32_t weights, bool accumulate = false, int rows = 2 * kCount) {
  sm90::MmaFence();
  IssueProduct(sums, fragments, weights, accumulate, rows);
  sm90::MmaCommit();
  sm90::MmaWait();
  sm90::KeepInRegisters(sums);
}

// Calls store(half, group, run) with the thread's 8 of each 32 features of a chunk.
template <int kSteps, typename Store>
__device__ void ProjectChunk(const uint32_t (&normal)[kSteps][4], uint32_t weights, Store store) {
  float sums[kChunkWidth / 2];
  Multiply(sums, normal, weights);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto word = [&](int j) {
      const int first = i / 2 * 16 + 4 * j + i % 2 * 2;
      return gpu::Pack2<BFloat16>(sums[first], sums[first + 1]);
    };
    store(i % 2, i / 2, uint4{word(0), word(1), word(2), word(3)});
  }
}

// Calls store(half, head, value) with the thread's share of a bias. The weights are shared memory.
template <int kHeads, int kSteps, typename Store>
__device__ void ProjectHeads(const uint32_t (&normal)[kSteps][4], const BFloat16* weights,
                             Store store) {
  float biases[kHeads / 2];
  Multiply(biases, normal, sm90::SharedAddress(weights));
#pragma unroll
  for (int i = 0; i < kHeads / 2; ++i) {
    store(i / 2 % 2, static_cast<int>(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2), biases[i]);
  }
}

}  // namespace kernelserve::triangle_attention
