// gemm's activations, for host and device code.
#pragma once

#include <cmath>

#include "kernels/core/arith.h"
#include "kernels/lib/activations.h"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {

// For a negative x, the usual 1 + erf and 1 + tanh would cancel. These forms do not, but they
// magnify the rounding of their argument, so each puts back what that lost.
KS_HOST_DEVICE inline float Gelu(float x) {
  const double exact = -0.7071067811865476 * x;
  const auto z = static_cast<float>(exact);
  const float lost = z > 1 && z < 16 ? static_cast<float>(exact - z) : 0;
  const float tail = erfcf(z);
  return 0.5F * x * (lost == 0 ? tail : tail - 2 * z * lost * tail);
}

KS_HOST_DEVICE inline float GeluTanh(float x) {
  const double exact = -1.5957691216057308 * x * (1 + 0.044715 * x * x);
  const auto z = static_cast<float>(exact);
  const float power = expf(z);
  return x / (1 + (z > 1 && z < 80 ? power + static_cast<float>(exact - z) * power : power));
}

KS_HOST_DEVICE inline float Activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return x < 0 ? 0 : x;  // Unlike fmaxf, this keeps a NaN.
    case Activation::kGelu:
      return Gelu(x);
    case Activation::kGeluTanh:
      return GeluTanh(x);
    case Activation::kSilu:
      return Silu(x);
  }
  return x;
}

}  // namespace kernelserve::gemm
