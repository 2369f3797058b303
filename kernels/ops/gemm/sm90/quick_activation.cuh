// Activations for 16-bit results, in under half the instructions of the library's forms. No MMA
// hides an epilogue, and these errors are far below a rounding step of the result.
#pragma once

#include <numbers>

#include "kernels/backends/sm90/fast_math.cuh"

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

// The polynomial is a fit to log2 of the normal distribution's tail beyond |x|. The tail's relative
// error is 5e-6 up to 3, and 2e-4 up to 6. From there on the fit keeps falling.
__device__ inline float QuickGelu(float x) {
  constexpr float kFit[] = {5.37435735e-5F,
                            -8.77915649e-4F,
                            8.33699945e-3F,
                            -5.36801629e-2F,
                            -0.458681911F,
                            -1.15118468F,
                            -1};
  float power = -1.38444341e-6F;
#pragma unroll
  for (const float coefficient : kFit) power = power * fabsf(x) + coefficient;
  const float tail = FastExp2(power);
  return x * (x > 0 ? 1 - tail : tail);
}

}  // namespace kernelserve::sm90::matmul
