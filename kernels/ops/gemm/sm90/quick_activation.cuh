// Activations for 16-bit results, in under half the instructions of the library's forms. No MMA
// hides an epilogue, and these errors are far below a rounding step of the result.
#pragma once

#include <numbers>

#include "kernels/lib/gpu/fast_gelu.cuh"
#include "kernels/lib/sm90/fast_math.cuh"

namespace kernelserve::sm90::matmul {

// x / (1 + 2^power)
__device__ inline float Squash(float x, float power) {
  return x * FastReciprocal(1 + FastExp2(power));
}

inline constexpr float kLog2OfE = std::numbers::log2e_v<float>;

__device__ inline float QuickSilu(float x) { return Squash(x, -kLog2OfE * x); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
__device__ inline float QuickGeluTanh(float x) {
  constexpr float kLinear = -2 * kLog2OfE * 0.79788456F;
  return Squash(x, x * (kLinear + kLinear * 0.044715F * (x * x)));
}

__device__ inline float QuickGelu(float x) {
  return gpu::QuickGelu(x, [](float power) { return FastExp2(power); });
}

}  // namespace kernelserve::sm90::matmul
