// wgmma on E4M3: D[64,N] += A[64,32] * B[N,32]^T, from K-major tiles. Everything else is as in
// wgmma.cuh, but that the sums keep only about 14 bits.
#pragma once

#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::sm90 {

// N is 32, 64 or 128. A step is 32 bytes of k, as it is in 16 bits.
template <int kCount>
__device__ inline void MmaE4M3(float (&d)[kCount], KMajor a_tile, KMajor b_tile, int accumulate) {
  [[maybe_unused]] constexpr int kTransposeA = 0;
  [[maybe_unused]] constexpr int kTransposeB = 0;
  const uint64_t a = a_tile.descriptor();
  const uint64_t b = b_tile.descriptor();
  if constexpr (2 * kCount == 32) {
    KS_FROM_SHARED(32, "k32.f32.e4m3.e4m3", 16, 17, 18, "");
  } else if constexpr (2 * kCount == 64) {
    KS_FROM_SHARED(64, "k32.f32.e4m3.e4m3", 32, 33, 34, "");
  } else {
    static_assert(2 * kCount == 128);
    KS_FROM_SHARED(128, "k32.f32.e4m3.e4m3", 64, 65, 66, "");
  }
}

}  // namespace kernelserve::sm90
