// The two products of attention's backward passes. A wave keeps the vectors of kRowBlocks blocks of
// tokens in registers, kDepth blocks of channels each, and meets one block of a tile's tokens.
#pragma once

#include "kernels/lib/mma/tile.cuh"

namespace kernelserve::mma {

template <typename Isa, typename T, int kRowBlocks, int kDepth>
struct WaveVectors {
  using Accumulator = typename Isa::Accumulator;
  using Fragment = typename Isa::Fragment;

  // Adds the dot product of each of the wave's vectors with each of the block's.
  template <typename From>
  __device__ __forceinline__ static void AddDots(Accumulator* dots, const Fragment (*own)[kDepth],
                                                 const From& tile, int block) {
#pragma unroll
    for (int l = 0; l < kDepth; ++l) {
      const Fragment other = Isa::template Load<Side::kB, false>(tile, block * kBlock, l * kBlock);
#pragma unroll
      for (int i = 0; i < kRowBlocks; ++i) Isa::template Multiply<T>(dots[i], own[i][l], other);
    }
  }

  // Adds the block's vectors, each times its factor.
  template <typename From>
  __device__ __forceinline__ static void AddVectors(Accumulator (*sums)[kDepth],
                                                    const Accumulator* factors, const From& tile,
                                                    int block) {
    Fragment rounded[kRowBlocks];
#pragma unroll
    for (int i = 0; i < kRowBlocks; ++i) rounded[i] = factors[i].template Rounded<T>();
#pragma unroll
    for (int l = 0; l < kDepth; ++l) {
      const Fragment other = Isa::template Load<Side::kB, true>(tile, l * kBlock, block * kBlock);
#pragma unroll
      for (int i = 0; i < kRowBlocks; ++i) Isa::template Multiply<T>(sums[i][l], rounded[i], other);
    }
  }

  // Reads this lane's row r from a vector of `width` channels. Zeros follow them.
  __device__ __forceinline__ static void Load(Fragment (&own)[kDepth], int r, const T* vector,
                                              int width) {
#pragma unroll
    for (int n = 0; n < 4 * kDepth; n += 2) {
      own[n / 4].pairs[r][n % 4 / 2] =
          Channel(n) < width ? *reinterpret_cast<const uint32_t*>(vector + Channel(n)) : 0;
    }
  }

  // Writes this lane's row r, times `factor`, to a vector of `width` channels.
  __device__ __forceinline__ static void Store(T* vector, int64_t width,
                                               const Accumulator (&sums)[kDepth], int r,
                                               float factor) {
#pragma unroll
    for (int n = 0; n < 4 * kDepth; n += 2) {
      const int channel = Channel(n);
      const float* pair = &sums[n / 4].values[r][n % 4];
      if (channel >= width) continue;
      *reinterpret_cast<uint32_t*>(vector + channel) =
          gpu::Pack2<T>(pair[0] * factor, pair[1] * factor);
    }
  }

 private:
  // Of value n of a lane's row.
  __device__ __forceinline__ static int Channel(int n) {
    return n / 4 * kBlock + Isa::Column(n % 4);
  }
};

}  // namespace kernelserve::mma
