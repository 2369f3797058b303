// Functions of one instruction, right to about 2^-22, that take and give subnormals as 0.
#pragma once

#include "kernels/lib/mma/sm80_ptx.cuh"

namespace kernelserve::sm90 {

using sm80::FastExp2;

__device__ inline float FastReciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace kernelserve::sm90
