// From the state of a row or a channel to its outputs, for host and device code. Elements is
// HostElements or gpu::DeviceElements.
#pragma once

#include <cmath>

#include "kernels/ops/norm/op.h"

namespace kernelserve::reduction::norm {

using SquareSum = Scalar<SumOfSquares>;

struct Standardizer {
  KS_HOST_DEVICE Standardizer(const Params& p, float its_mean, float variance)
      : mean(its_mean), rstd(1 / sqrtf(variance + p.eps)) {}

  // Writes the outputs `mean` and `rstd`.
  KS_HOST_DEVICE void Save(const Params& p, int64_t result) const {
    if (p.mean != nullptr) p.mean[result] = mean;
    if (p.rstd != nullptr) p.rstd[result] = rstd;
  }

  // These include batch_norm's weight and bias.
  template <typename Elements>
  KS_HOST_DEVICE Coefficients CoefficientsOf(const Params& p, int64_t result) const {
    const auto load = [&](TensorRef tensor, float absent) {
      return tensor.data == nullptr ? absent : Elements::Load(tensor.data, tensor.dtype, result);
    };
    return {mean, rstd * load(p.channel_weight, 1), load(p.channel_bias, 0)};
  }

  float mean;
  float rstd;
};

template <typename Real>
KS_HOST_DEVICE Standardizer StandardizerOf(const Params& p, const WelfordOf<Real>& state) {
  return {p, state.count == 0 ? NAN : static_cast<float>(state.mean),
          static_cast<float>(state.m2 / state.count)};
}

template <typename Real>
KS_HOST_DEVICE Standardizer StandardizerOf(const Params& p,
                                           const Scalar<SumOfSquares, Real>& state) {
  return {p, 0, static_cast<float>(state.value / static_cast<Real>(p.shape.length))};
}

// A batch without values leaves the running statistics as they were.
template <typename Elements, typename Real>
KS_HOST_DEVICE void UpdateRunningStatistics(const Params& p, int64_t channel,
                                            const WelfordOf<Real>& batch) {
  const auto update = [&](TensorRef from, TensorRef to, Real of_batch) {
    if (to.data == nullptr) return;
    const float old = Elements::Load(from.data, from.dtype, channel);
    const float blend = (1 - p.momentum) * old + p.momentum * static_cast<float>(of_batch);
    Elements::Store(to.data, to.dtype, channel, batch.count == 0 ? old : blend);
  };
  update(p.running_mean, p.new_running_mean, batch.mean);
  update(p.running_var, p.new_running_var, batch.m2 / (batch.count - 1));
}

// Ends the first of two passes: it fills the arrays, and writes every output but `out`.
template <typename Elements>
struct Epilogue {
  Params p;
  CoefficientArrays arrays;

  template <typename State>
  KS_HOST_DEVICE void operator()(int64_t result, const State& state) const {
    Save(result, StandardizerOf(p, state));
    if constexpr (!kIsScalar<State>) UpdateRunningStatistics<Elements>(p, result, state);
  }

  KS_HOST_DEVICE void FromRunningStatistics(int64_t channel) const {
    Save(channel, {p, Elements::Load(p.running_mean.data, p.running_mean.dtype, channel),
                   Elements::Load(p.running_var.data, p.running_var.dtype, channel)});
    UpdateRunningStatistics<Elements>(p, channel, Welford());
  }

  KS_HOST_DEVICE void Save(int64_t result, const Standardizer& standardizer) const {
    arrays.Put(result, standardizer.CoefficientsOf<Elements>(p, result));
    standardizer.Save(p, result);
  }
};

}  // namespace kernelserve::reduction::norm
