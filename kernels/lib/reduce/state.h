// The states that a reduction accumulates, for host and device code. A default state is that of no
// values, and Merge adds another state's values to it. Of(for_each) is the state of the values that
// for_each(visit) passes to `visit`, and may ask for them twice.
#pragma once

#include <cmath>

#include "kernels/core/arith.h"

namespace kernelserve::reduction {

inline constexpr float kNegativeInfinity = -INFINITY;

// The operations of a Scalar state: Combine is folded over the Term of each value.
struct Sum {
  static constexpr float kIdentity = 0;
  template <typename Real>
  KS_HOST_DEVICE static Real Term(Real x) {
    return x;
  }
  template <typename Real>
  KS_HOST_DEVICE static Real Combine(Real a, Real b) {
    return a + b;
  }
};

struct SumOfSquares : Sum {
  template <typename Real>
  KS_HOST_DEVICE static Real Term(Real x) {
    return x * x;
  }
};

// Unlike fmax, this keeps a NaN.
struct Max {
  static constexpr float kIdentity = kNegativeInfinity;
  template <typename Real>
  KS_HOST_DEVICE static Real Term(Real x) {
    return x;
  }
  template <typename Real>
  KS_HOST_DEVICE static Real Combine(Real a, Real b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || std::isnan(a) ? a : b;
#endif
  }
};

template <typename Op, typename Real = float>
struct Scalar {
  using Operation = Op;

  Real value = Op::kIdentity;

  template <typename ForEach>
  KS_HOST_DEVICE static Scalar Of(const ForEach& for_each) {
    Scalar state;
    for_each([&](Real x) { state.value = Op::Combine(state.value, Op::Term(x)); });
    return state;
  }

  KS_HOST_DEVICE void Merge(const Scalar& other) { value = Op::Combine(value, other.value); }
};

template <typename State>
inline constexpr bool kIsScalar = requires { typename State::Operation; };

// The mean, and M2: the sum of squared deviations from it.
template <typename Real>
struct WelfordOf {
  Real mean = 0;
  Real m2 = 0;
  Real count = 0;

  template <typename ForEach>
  KS_HOST_DEVICE static WelfordOf Of(const ForEach& for_each) {
    WelfordOf state;
    for_each([&](Real x) {
      state.mean += x;
      state.count += 1;
    });
    state.mean /= state.count;
    for_each([&](Real x) { state.m2 += (x - state.mean) * (x - state.mean); });
    return state;
  }

  // Chan's formula. It works on the difference of the means, so large means cost no accuracy.
  KS_HOST_DEVICE void Merge(const WelfordOf& other) {
    if (other.count == 0) return;
    if (count == 0) {
      *this = other;
      return;
    }
    const Real delta = other.mean - mean;
    const Real share = other.count / (count + other.count);
    *this = {mean + delta * share, m2 + other.m2 + delta * delta * count * share,
             count + other.count};
  }
};
using Welford = WelfordOf<float>;

// What to subtract before exp. Values that are all -Inf must not make a NaN, since the rest of
// their row may be finite.
template <typename Real>
KS_HOST_DEVICE Real ExpShift(Real max) {
  return max == kNegativeInfinity ? 0 : max;
}

// The maximum, and the sum of exp(x - maximum).
template <typename Real>
struct OnlineSoftmaxOf {
  Real row_max = kNegativeInfinity;
  Real row_sum = 0;

  template <typename ForEach>
  KS_HOST_DEVICE static OnlineSoftmaxOf Of(const ForEach& for_each) {
    OnlineSoftmaxOf state = {Scalar<Max, Real>::Of(for_each).value};
    const Real shift = ExpShift(state.row_max);
    for_each([&](Real x) { state.row_sum += expf(static_cast<float>(x - shift)); });
    return state;
  }

  KS_HOST_DEVICE Real RescaledSum(Real new_max) const {
    return row_sum * std::exp(row_max - ExpShift(new_max));
  }

  KS_HOST_DEVICE void Merge(const OnlineSoftmaxOf& other) {
    const Real new_max = Max::Combine(row_max, other.row_max);
    *this = {new_max, RescaledSum(new_max) + other.RescaledSum(new_max)};
  }
};
using OnlineSoftmax = OnlineSoftmaxOf<float>;

}  // namespace kernelserve::reduction
