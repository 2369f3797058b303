// gemm's activations, for host and device code.
#pragma once

#include <cmath>

#include "kernels/core/arith.h"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {

KS_HOST_DEVICE inline float Silu(float x) { return x / (1 + expf(-x)); }

KS_HOST_DEVICE inline float Activate(Activation activation, float x) {
  constexpr float kSqrtHalf = 0.70710678F;
  constexpr float kSqrtTwoOverPi = 0.79788456F;
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return x < 0 ? 0 : x;  // Unlike fmaxf, this keeps a NaN.
    case Activation::kGelu:  // 1 + erf, and 1 + tanh below, would cancel for a negative x.
      return 0.5F * x * erfcf(-x * kSqrtHalf);
    case Activation::kGeluTanh:
      return x / (1 + expf(-2 * kSqrtTwoOverPi * (x + 0.044715F * x * x * x)));
    case Activation::kSilu:
      return Silu(x);
  }
  return x;
}

}  // namespace kernelserve::gemm
