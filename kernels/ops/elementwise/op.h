// The operators that treat each element on its own, as their kernels see them. The function and the
// dtypes are values, and not template parameters, so that one kernel serves them all.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "kernels/ops/elementwise/broadcast.h"

namespace kernelserve::elementwise {

// All but add, which has its own GPU kernel and its own cases.
inline constexpr std::array kOperators = {
    "sub",       "mul",       "div",     "pow",     "exp",
    "log",       "sqrt",      "relu",    "sigmoid", "tanh",
    "gelu",      "silu",      "cast",    "dropout", "activation_backward",
    "sgd_step",  "adam_step", "minimum", "maximum", "floor_div",
    "remainder", "equal",     "less",    "isin",    "where",
    "clamp"};

// Of the operands a and b. Those that end in Backward give b times the derivative at a.
enum class Function : uint8_t {
  kIdentity,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kPow,
  kMinimum,
  kMaximum,
  kFloorDiv,
  kRemainder,
  kEqual,
  kLess,
  kIsIn,
  kWhere,
  kClamp,
  kExp,
  kLog,
  kSqrt,
  kRelu,
  kSigmoid,
  kTanh,
  kGelu,
  kGeluTanh,
  kSilu,
  kReluBackward,
  kSigmoidBackward,
  kTanhBackward,
  kGeluBackward,
  kGeluTanhBackward,
  kSiluBackward,
};

// As torch.clamp: a NaN stays, and `high` wins if the bounds cross.
template <typename T>
KS_HOST_DEVICE T Clamp(T value, T low, T high) {
  value = value < low ? low : value;
  return value > high ? high : value;
}

struct Bounds {
  float low = -INFINITY;
  float high = INFINITY;
};

inline constexpr int kSeedInput = 1;

struct Dropout {
  uint64_t seed = 0;               // The attribute, for a call without the input.
  DType seed_dtype = DType::kI64;  // Of the input.
  uint64_t threshold = 0;          // An element is kept when its 32 random bits reach this.
  float scale = 1;
};

// out = function(a, b).
struct Pointwise {
  enum class SourceOfB : uint8_t { kNone, kInput, kDropout };

  Function function = Function::kIdentity;
  SourceOfB b_source = SourceOfB::kNone;
  BroadcastLayout layout;
  Dropout dropout;
  Bounds bounds;  // Of clamp.

  // Only a cast has other dtypes.
  bool floating() const { return IsFloat(layout.dtype) && IsFloat(layout.out_dtype); }
};

Pointwise PointwiseOf(const Problem& problem);

// The inputs of an optimiser's step. SGD keeps at most the first moment, its momentum.
enum UpdateInput : uint8_t { kParam, kGrad, kFirstMoment, kSecondMoment, kUpdateInputs };

struct Update {
  int64_t elements = 0;
  int inputs = 0;  // How many of them are given.
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): also device code.
  DType dtypes[kUpdateInputs] = {DType::kF32, DType::kF32, DType::kF32, DType::kF32};
  float lr = 0;            // For Adam, over the first moment's bias correction.
  float weight_decay = 0;  // Added to the gradient.
  float shrink = 1;        // Multiplies the parameter: a decoupled weight decay.
  float momentum = 0;
  bool nesterov = false;
  float one_minus_beta1 = 0;
  float one_minus_beta2 = 0;
  float beta2 = 0;
  float root_correction = 1;  // Multiplies the root of the second moment.
  float eps = 0;
};

inline bool IsUpdate(const Problem& problem) { return problem.op->outputs.empty(); }
Update UpdateOf(const Problem& problem);

}  // namespace kernelserve::elementwise
