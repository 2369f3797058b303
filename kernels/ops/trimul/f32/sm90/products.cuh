// Split products by wgmma, with operand A's terms in registers and B's in shared memory. A block is
// two warpgroups, which take turns at the tensor cores: one splits or stores while the other
// multiplies.
//
// Unlike in lib/mma/split.cuh, values are not scaled, and no sum is computed again. So values below
// 2^-110 keep fewer bits, and an Inf gives NaN unless it goes through SplitKeepingInf.
#pragma once

#include "kernels/lib/mma/split.cuh"
#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/attention/token_tile.cuh"

namespace kernelserve::trimul::f32::hopper {

using attention::fmha::ColumnOf;
using attention::fmha::RowOf;
using attention::fmha::ThreadColumn;
using mma::kTerms;

inline constexpr int kBlockThreads = 2 * sm90::kWarpgroupSize;
inline constexpr int kSide = 128;  // A block's lines of A, and of B.

// A thread's share of the block's kSide x kSide results.
using Sums = float[kSide / 2];

// The thread's line r of A.
__device__ inline int OwnLine(int r) {
  return threadIdx.x / sm90::kWarpSize * 16 + sm90::LaneIndex() / 4 + 8 * r;
}

// An Inf goes into the last term, which meets only the other operand's first. Its own first term
// keeps the sign, in case the other operand is infinite too. What a finite value has beyond the
// largest bf16 goes there as well, since it would round to Inf.
__device__ inline mma::TermPairs SplitKeepingInf(float low, float high) {
  const auto head = [](float value) {
    constexpr float kLargestBf16 = 0x1.fep127F;
    return fabsf(value) > kLargestBf16 ? copysignf(isinf(value) ? 1 : kLargestBf16, value) : value;
  };
  mma::TermPairs pairs = mma::SplitUnscaled(head(low), head(high));
  pairs.terms[kTerms - 1] |= gpu::Pack2<gpu::BFloat16>(low - head(low), high - head(high));
  return pairs;
}

// A thread's share of a warp's 16 lines, over kSteps runs of 16 values of K.
template <int kSteps>
struct Fragments {
  uint32_t terms[kTerms][kSteps][4];

  __device__ void Set(int step, int i, const mma::TermPairs& pairs) {
#pragma unroll
    for (int t = 0; t < kTerms; ++t) terms[t][step][i] = pairs.terms[t];
  }
};

template <int kDepth>
using TermTile = attention::fmha::TokenTile<kSide, kDepth>;

// Gives the first warpgroup its first turn.
__device__ inline void BeginTurns() {
  if (sm90::WarpgroupIndex() == 1) sm90::NamedArrive(1, kBlockThreads);
}

// Issues sums = a·bᵀ in this warpgroup's turn, from run `first_step` of b on. The tensor cores
// truncate their sums, so the smallest terms go first. A turn also orders what the other warpgroup
// did before its last one.
template <int kSteps, int kDepth>
__device__ inline void IssueProducts(Sums& sums, Fragments<kSteps>& a,
                                     const TermTile<kDepth> (&b)[kTerms], int first_step = 0) {
  const int group = sm90::WarpgroupIndex();
  // Hidden from the compiler, which would keep every descriptor in registers throughout.
  uint32_t address[] = {b[0].address()};
  sm90::KeepInRegisters(address);
  const sm90::KMajor first(__shfl_sync(~0U, address[0], 0));
#pragma unroll
  for (int n = 0; n < kTerms * kSteps; ++n) sm90::KeepInRegisters(a.terms[n / kSteps][n % kSteps]);
  sm90::NamedSync(1 + group, kBlockThreads);
  sm90::MmaFence();
#pragma unroll
  for (int order = kTerms - 1; order >= 0; --order) {
#pragma unroll
    for (int n = 0; n < (order + 1) * kSteps; ++n) {
      const sm90::KMajor term = first.Offset((order - n / kSteps) * sizeof(b[0]));
      sm90::Mma<gpu::BFloat16>(sums, a.terms[n / kSteps][n % kSteps],
                               TermTile<kDepth>::KStep(term, first_step + n % kSteps),
                               order < kTerms - 1 || n > 0);
    }
  }
  sm90::MmaCommit();
  sm90::NamedArrive(2 - group, kBlockThreads);
}

__device__ inline void AwaitProducts(Sums& sums) {
  sm90::MmaWait<0>();
  sm90::KeepInRegisters(sums);
}

}  // namespace kernelserve::trimul::f32::hopper
