// The elementwise operators that do not compute in f32: integer arithmetic, comparisons and where.
// Each element is held as its bits, sign-extended to 64, so that one function serves every dtype.
#pragma once

#include <cstdint>

#include "kernels/core/index.h"
#include "kernels/core/kernel.h"
#include "kernels/ops/elementwise/op.h"

namespace kernelserve::elementwise {

struct Exact {
  static constexpr int kMaxOperands = 3;

  Function function = Function::kIdentity;
  BroadcastLayout layout;
  int operands = 2;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): also device code.
  int sizes[kMaxOperands] = {};  // The bytes of an element of each.
  int out_size = 0;
  int64_t low = INT64_MIN;  // clamp's bounds.
  int64_t high = INT64_MAX;
  int64_t candidates = 0;  // How many values isin looks among.
  int32_t infinity = 0;    // Its bits in the first operand's dtype; 0 unless that is floating.

  KS_HOST_DEVICE bool divides() const {
    return function == Function::kFloorDiv || function == Function::kRemainder;
  }
};

bool IsExact(const Problem& problem);
Exact ExactOf(const Problem& problem);

// Single bytes are u8 or bool, or else are only moved, so they have no sign.
KS_HOST_DEVICE inline int64_t LoadBits(const void* data, int size, int64_t index) {
  if (size == 8) return static_cast<const int64_t*>(data)[index];
  if (size == 4) return static_cast<const int32_t*>(data)[index];
  if (size == 2) return static_cast<const int16_t*>(data)[index];
  return static_cast<const uint8_t*>(data)[index];
}

// Keeps the low bytes, which is how results wrap.
KS_HOST_DEVICE inline void StoreBits(void* data, int size, int64_t index, int64_t bits) {
  if (size == 8) {
    static_cast<int64_t*>(data)[index] = bits;
  } else if (size == 4) {
    static_cast<int32_t*>(data)[index] = static_cast<int32_t>(bits);
  } else if (size == 2) {
    static_cast<int16_t*>(data)[index] = static_cast<int16_t>(bits);
  } else {
    static_cast<uint8_t*>(data)[index] = static_cast<uint8_t>(bits);
  }
}

// Python's a // b or a % b. The caller reports a divisor of 0.
KS_HOST_DEVICE inline int64_t Divide(int64_t a, int64_t b, bool wants_remainder) {
  // Either divisor can trap: -1 does with the least integer.
  if (b == 0 || b == -1) return wants_remainder ? 0 : static_cast<int64_t>(0 - uint64_t(a));
  const int64_t quotient = a / b;
  const int64_t remainder = a - quotient * b;
  const bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
  if (wants_remainder) return rounded_up ? remainder + b : remainder;
  return rounded_up ? quotient - 1 : quotient;
}

KS_HOST_DEVICE inline bool IsAmong(int64_t value, const void* values, int size, int64_t count) {
  int64_t i = 0;
  while (i < count && LoadBits(values, size, i) != value) ++i;
  return i < count;
}

// Calls run(f) with a comparison as a callable of two operands, so that the choice stays outside
// run's loop.
template <typename Run>
KS_HOST_DEVICE void WithComparison(const Exact& e, const Run& run) {
  const bool less = e.function == Function::kLess;
  const auto compare = [less](auto a, auto b) { return a == b ? !less : less && a < b; };
  if (e.layout.dtype == DType::kBool) {
    return run([&](int64_t a, int64_t b) { return compare(int{a != 0}, int{b != 0}); });
  }
  if (e.infinity == 0) return run([&](int64_t a, int64_t b) { return compare(a, b); });
  // A float is a sign and a magnitude, whose bits are in the order of its values.
  const int32_t mask = e.sizes[0] == 4 ? 0x7fffffff : 0x7fff;
  run([&](int64_t a, int64_t b) {
    const int32_t x = static_cast<int32_t>(a) & mask;
    const int32_t y = static_cast<int32_t>(b) & mask;
    const bool holds = compare(a < 0 ? -x : x, b < 0 ? -y : y);
    return (x > y ? x : y) <= e.infinity && holds;
  });
}

// The same for any function but where. `second` is the second input.
template <typename Run>
KS_HOST_DEVICE void WithExactFunction(const Exact& e, const void* second, const Run& run) {
  using I = int64_t;
  using U = uint64_t;  // Its overflow is defined.
  switch (e.function) {
    case Function::kAdd:
      return run([](U a, U b) { return static_cast<I>(a + b); });
    case Function::kSub:
      return run([](U a, U b) { return static_cast<I>(a - b); });
    case Function::kMul:
      return run([](U a, U b) { return static_cast<I>(a * b); });
    case Function::kMinimum:
      return run([](I a, I b) { return a < b ? a : b; });
    case Function::kMaximum:
      return run([](I a, I b) { return a > b ? a : b; });
    case Function::kFloorDiv:
    case Function::kRemainder:
      return run([&](I a, I b) { return Divide(a, b, e.function == Function::kRemainder); });
    case Function::kClamp:
      return run([&](I a, I) { return Clamp(a, e.low, e.high); });
    case Function::kIsIn:
      return run([&](I a, I) { return IsAmong(a, second, e.sizes[1], e.candidates); });
    default:
      return WithComparison(e, run);
  }
}

}  // namespace kernelserve::elementwise
