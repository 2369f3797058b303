// The matrix products that both backward kernels issue.
#pragma once

#include "kernels/lib/sm90/attention/token_tile.cuh"

namespace kernelserve::attention::fmha::backward {

inline constexpr int kMmaK = 16;  // The depth of one wgmma.

template <int kSteps>
__device__ inline void KeepFragments(uint32_t (&fragments)[kSteps][4]) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) sm90::KeepInRegisters(fragments[step]);
}

template <int kPending, int kCount>
__device__ inline void WaitFor(float (&result)[kCount]) {
  sm90::MmaWait<kPending>();
  sm90::KeepInRegisters(result);
}

// Hides an address from the compiler, which would keep each step's descriptor in registers
// throughout.
__device__ inline uint32_t Opaque(uint32_t address) {
  asm volatile("" : "+r"(address));
  return address;
}

// own·otherᵀ, for warpgroup `group`'s rows of `own`.
template <typename T, int kRows, int kColumns, int kChannels>
__device__ inline void IssueScores(float (&scores)[kColumns / 2],
                                   const TokenTile<kRows, kChannels>& own, int group,
                                   const TokenTile<kColumns, kChannels>& other) {
  const sm90::KMajor rows(Opaque(own.address() + group * kWarpgroupRows * sm90::kRowBytes));
  const sm90::KMajor columns(other.address());
  sm90::MmaFence();
#pragma unroll
  for (int step = 0; step < kChannels / kMmaK; ++step) {
    sm90::Mma<T>(scores, TokenTile<kRows, kChannels>::KStep(rows, step),
                 TokenTile<kColumns, kChannels>::KStep(columns, step), step > 0);
  }
  sm90::MmaCommit();
}

// accum += fragments·other, such as dv += p·d_out.
template <typename T, int kColumns, int kChannels>
__device__ inline void IssueGradient(float (&accum)[kChannels / 2],
                                     uint32_t (&fragments)[kColumns / kMmaK][4],
                                     const TokenTile<kColumns, kChannels>& other, bool accumulate) {
  const sm90::MNMajor columns(other.address(), TokenTile<kColumns, kChannels>::kChunkBytes);
  KeepFragments(fragments);
  sm90::MmaFence();
#pragma unroll
  for (int step = 0; step < kColumns / kMmaK; ++step) {
    sm90::Mma<T>(accum, fragments[step], columns.KStep(step), accumulate || step > 0);
  }
  sm90::MmaCommit();
}

}  // namespace kernelserve::attention::fmha::backward
