// Functions of one instruction, right to about 2^-22, that take and give subnormals as 0.
#pragma once

namespace kernelserve::sm90 {

__device__ inline float FastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float FastReciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace kernelserve::sm90
