// Products as accurate as f32 on 16-bit matrix units. An operand is split into bf16 parts, each
// holding what the ones before it left over, and the products of the larger parts are summed.
#pragma once

#include "kernels/lib/mma/sm80.cuh"

namespace kernelserve::kda {

using Isa = mma::Sm80;
using Block = Isa::Accumulator;  // 16 x 16 values in f32, eight in each lane.

inline constexpr int kStateParts = 3;   // All 24 bits, for whatever reaches the f32 state.
inline constexpr int kOutputParts = 2;  // 16 bits, for what reaches only the 16-bit output.

template <int kParts>
struct Split {
  Isa::Fragment parts[kParts];
};

template <int kParts>
__device__ __forceinline__ Split<kParts> SplitOf(Block rest) {
  Split<kParts> split;
#pragma unroll
  for (Isa::Fragment& part : split.parts) {
    part = rest.Rounded<gpu::BFloat16>();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 taken = gpu::Unpack2<gpu::BFloat16>(part.pairs[i / 2][i % 2]);
      rest.values[i / 2][i % 2 * 2] -= taken.x;
      rest.values[i / 2][i % 2 * 2 + 1] -= taken.y;
    }
  }
  return split;
}

// product[i][j] is the sum over l of left[i][l]·right[j][l], to the precision of `right`. The units
// truncate their sums, so the smallest terms go first.
template <int kLeftParts, int kParts>
__device__ __forceinline__ Block SplitMma(const Split<kLeftParts>& left,
                                          const Split<kParts>& right) {
  static_assert(kLeftParts >= kParts);
  Block product = {};
#pragma unroll
  for (int order = kParts - 1; order >= 0; --order) {
#pragma unroll
    for (int i = 0; i <= order; ++i) {
      Isa::Multiply<gpu::BFloat16>(product, left.parts[i], right.parts[order - i]);
    }
  }
  return product;
}

}  // namespace kernelserve::kda
