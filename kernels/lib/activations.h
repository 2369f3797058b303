// Activations and their derivatives in f32, for host and device code.
#pragma once

#include <cmath>

#include "kernels/core/arith.h"

namespace kernelserve {

KS_HOST_DEVICE inline float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

KS_HOST_DEVICE inline float SigmoidSlope(float x) {
  const float y = Sigmoid(x);
  return y * (1 - y);
}

KS_HOST_DEVICE inline float Silu(float x) { return x / (1 + expf(-x)); }

KS_HOST_DEVICE inline float SiluSlope(float x) {
  const float y = Sigmoid(x);
  const float rest = x > 0 ? expf(-x) * y : 1 - y;  // x would magnify the rounding of 1 - y.
  return y * (1 + x * rest);
}

KS_HOST_DEVICE inline float TanhSlope(float x) {
  const float y = tanhf(x);
  return 1 - y * y;
}

namespace gelu_detail {

inline constexpr float kSqrtHalf = 0.70710678F;
inline constexpr float kSqrtTwoOverPi = 0.79788456F;
inline constexpr float kCubic = 0.044715F;

KS_HOST_DEVICE inline float NormalCdf(float x) { return 0.5F * (1 + erff(x * kSqrtHalf)); }

}  // namespace gelu_detail

KS_HOST_DEVICE inline float Gelu(float x) { return x * gelu_detail::NormalCdf(x); }

KS_HOST_DEVICE inline float GeluSlope(float x) {
  return gelu_detail::NormalCdf(x) + 0.5F * gelu_detail::kSqrtTwoOverPi * x * expf(-0.5F * x * x);
}

KS_HOST_DEVICE inline float GeluTanhArgument(float x) {
  return gelu_detail::kSqrtTwoOverPi * (x + gelu_detail::kCubic * x * x * x);
}

KS_HOST_DEVICE inline float GeluTanh(float x) {
  return 0.5F * x * (1 + tanhf(GeluTanhArgument(x)));
}

KS_HOST_DEVICE inline float GeluTanhSlope(float x) {
  const float y = tanhf(GeluTanhArgument(x));
  const float inner_slope = gelu_detail::kSqrtTwoOverPi * (1 + 3 * gelu_detail::kCubic * x * x);
  return 0.5F * (1 + y) + 0.5F * x * (1 - y * y) * inner_slope;
}

}  // namespace kernelserve
