// Rounds probabilities that lie in registers to MXFP8.
#pragma once

#include "kernels/backends/gpu/runtime.h"
#include "kernels/lib/mxfp8/round.h"

namespace kernelserve::attention::in_mxfp8 {

// This lane has at(0) to at(kCount - 1) of one block, and `join` gives the largest of a value among
// the block's lanes. Probabilities are too small to overflow, so they need not be divided by their
// scale.
template <int kCount, typename At, typename Join>
__device__ __forceinline__ void RoundProbabilities(const At& at, const Join& join) {
  float largest = at(0);
#pragma unroll
  for (int j = 1; j < kCount; ++j) largest = fmaxf(largest, at(j));
  const uint8_t scale = mxfp8::ChooseScale(__float_as_uint(join(largest)), /*round_up=*/true);
  const float least_normal = mxfp8::kLeastNormal * mxfp8::ScaleValue(scale);
#pragma unroll
  for (int j = 0; j < kCount; ++j) at(j) = mxfp8::RoundMagnitude(at(j), least_normal);
}

}  // namespace kernelserve::attention::in_mxfp8
