// The arithmetic on one element, for host and device code.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/index.h"
#include "kernels/core/random.h"
#include "kernels/lib/activations.h"
#include "kernels/ops/elementwise/op.h"

namespace kernelserve::elementwise {

// Calls run(f) with a function of one operand as a callable, so that the choice stays outside run's
// loop. The identity, and a function of two operands, call nothing.
template <typename Run>
KS_HOST_DEVICE void WithUnaryFunction(Function function, Bounds bounds, const Run& run) {
  switch (function) {
    case Function::kClamp:
      return run([bounds](float a) { return Clamp(a, bounds.low, bounds.high); });
    case Function::kExp:
      return run([](float a) { return expf(a); });
    case Function::kLog:
      return run([](float a) { return logf(a); });
    case Function::kSqrt:
      return run([](float a) { return sqrtf(a); });
    case Function::kRelu:
      return run([](float a) { return a < 0 ? 0 : a; });  // Unlike fmaxf, it keeps a NaN.
    case Function::kSigmoid:
      return run([](float a) { return Sigmoid(a); });
    case Function::kTanh:
      return run([](float a) { return tanhf(a); });
    case Function::kGelu:
      return run([](float a) { return Gelu(a); });
    case Function::kGeluTanh:
      return run([](float a) { return GeluTanh(a); });
    case Function::kSilu:
      return run([](float a) { return Silu(a); });
    default:
      return;
  }
}

// The same for any function, as a callable of two operands.
template <typename Run>
KS_HOST_DEVICE void WithFunction(Function function, Bounds bounds, const Run& run) {
  switch (function) {
    case Function::kAdd:
      return run([](float a, float b) { return a + b; });
    case Function::kSub:
      return run([](float a, float b) { return a - b; });
    case Function::kMul:
      return run([](float a, float b) { return a * b; });
    case Function::kDiv:
      return run([](float a, float b) { return a / b; });
    case Function::kPow:
      return run([](float a, float b) { return b == 2 ? a * a : powf(a, b); });
    case Function::kMinimum:  // Unlike fminf and fmaxf, these keep a NaN.
      return run([](float a, float b) { return a < b || std::isnan(a) ? a : b; });
    case Function::kMaximum:
      return run([](float a, float b) { return a > b || std::isnan(a) ? a : b; });
    case Function::kReluBackward:
      return run([](float a, float b) { return a <= 0 ? 0 : b; });
    case Function::kSigmoidBackward:
      return run([](float a, float b) { return b * SigmoidSlope(a); });
    case Function::kTanhBackward:
      return run([](float a, float b) { return b * TanhSlope(a); });
    case Function::kGeluBackward:
      return run([](float a, float b) { return b * GeluSlope(a); });
    case Function::kGeluTanhBackward:
      return run([](float a, float b) { return b * GeluTanhSlope(a); });
    case Function::kSiluBackward:
      return run([](float a, float b) { return b * SiluSlope(a); });
    default:
      return WithUnaryFunction(
          function, bounds, [&](auto unary) { run([unary](float a, float) { return unary(a); }); });
  }
}

// `input` is null when the seed is an attribute.
KS_HOST_DEVICE inline uint64_t SeedOf(const Dropout& dropout, const void* input) {
  if (input == nullptr) return dropout.seed;
  return static_cast<uint64_t>(LoadIndex(input, dropout.seed_dtype, 0));
}

// What dropout multiplies elements 2·pair and 2·pair + 1 by. They share one draw.
KS_HOST_DEVICE inline void DropoutFactors(const Dropout& dropout, uint64_t seed, int64_t pair,
                                          float& even, float& odd) {
  const uint64_t bits = RandomBits(seed, pair);
  even = (bits & 0xffffffffU) >= dropout.threshold ? dropout.scale : 0;
  odd = (bits >> 32) >= dropout.threshold ? dropout.scale : 0;
}

// Truncates and saturates; NaN gives 0.
KS_HOST_DEVICE inline int64_t ToInteger(float value, DType dtype) {
  if (dtype == DType::kBool) return value != 0 ? 1 : 0;
  const int64_t most = dtype == DType::kI64 ? INT64_MAX : (dtype == DType::kI32 ? INT32_MAX : 255);
  const int64_t least = dtype == DType::kU8 ? 0 : -most - 1;
  if (value >= static_cast<float>(most)) return most;
  if (value <= static_cast<float>(least)) return least;
  return std::isnan(value) ? 0 : static_cast<int64_t>(value);
}

// A cast from or to an integer. Between integers it never passes through f32, and it wraps.
template <typename Elements>
KS_HOST_DEVICE void CastElement(const void* x, DType from, void* out, DType to, int64_t i) {
  if (IsFloat(to)) return Elements::Store(out, to, i, Elements::Load(x, from, i));
  int64_t value = 0;
  if (from == DType::kI32 || from == DType::kI64) {
    value = LoadIndex(x, from, i);
  } else {
    value = ToInteger(Elements::Load(x, from, i), to);
  }
  if (to == DType::kI64) {
    static_cast<int64_t*>(out)[i] = value;
  } else if (to == DType::kI32) {
    static_cast<int32_t*>(out)[i] = static_cast<int32_t>(value);
  } else {
    static_cast<uint8_t*>(out)[i] = static_cast<uint8_t>(to == DType::kBool ? value != 0 : value);
  }
}

// A moment that the optimiser does not keep is neither read nor changed.
KS_HOST_DEVICE inline void Step(const Update& u, float& param, float grad, float& first,
                                float& second) {
  if (u.weight_decay != 0) grad += u.weight_decay * param;
  if (u.inputs > kSecondMoment) {
    first += u.one_minus_beta1 * (grad - first);
    second = u.beta2 * second + u.one_minus_beta2 * grad * grad;
    grad = first / (sqrtf(second) * u.root_correction + u.eps);
  } else if (u.inputs > kFirstMoment) {
    first = u.momentum * first + grad;
    grad = u.nesterov ? grad + u.momentum * first : first;
  }
  param = param * u.shrink - u.lr * grad;
}

}  // namespace kernelserve::elementwise
