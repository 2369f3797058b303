// Functions of one instruction, right to about 2^-22, that take and give subnormals as 0; and
// activations that are made of them.
#pragma once

#include <numbers>

#include "kernels/lib/gpu/fast_gelu.cuh"
#include "kernels/lib/mma/sm80_ptx.cuh"

namespace kernelserve::sm90 {

using sm80::FastExp2;

__device__ inline float FastReciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Activations for 16-bit results, in under half the instructions of the library's forms. Their
// errors are far below a rounding step of the result.

// x / (1 + 2^power)
__device__ inline float TimesSigmoid(float x, float power) {
  return x * FastReciprocal(1 + FastExp2(power));
}

inline constexpr float kLog2OfE = std::numbers::log2e_v<float>;

__device__ inline float FastSilu(float x) { return TimesSigmoid(x, -kLog2OfE * x); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
__device__ inline float FastGeluTanh(float x) {
  constexpr float kLinear = -2 * kLog2OfE * 0.79788456F;
  return TimesSigmoid(x, x * (kLinear + kLinear * 0.044715F * (x * x)));
}

__device__ inline float FastGelu(float x) {
  return gpu::QuickGelu(x, [](float power) { return FastExp2(power); });
}

// This one is right to about 2^-11.
__device__ inline float FastTanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace kernelserve::sm90
