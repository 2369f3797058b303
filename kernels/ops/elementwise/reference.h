// The elementwise operators straight from their definitions.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <string>

#include "kernels/harness/reference_tools.h"

namespace kernelserve::elementwise::reference {

// Of two operands. `r` rounds a step that the plain computation takes in f32.
using Formula = double (*)(const Rounding& r, double a, double b);

inline double Logistic(const Rounding& r, double x) {
  return r.F32(1 / r.F32(1 + r.F32(std::exp(-x))));
}
inline double Phi(const Rounding& r, double x) {
  return r.F32(1 + r.F32(std::erf(r.F32(x / std::numbers::sqrt2)))) / 2;
}
inline const double kRootTwoOverPi = std::sqrt(2 / std::numbers::pi);
inline double CubicTanh(const Rounding& r, double x) {
  return r.F32(std::tanh(r.F32(kRootTwoOverPi * r.F32(x + 0.044715 * x * x * x))));
}

inline Formula FormulaOf(const std::string& name) {
  using R = const Rounding&;
  static const std::map<std::string, Formula> formulas = {
      {"add", [](R, double a, double b) { return a + b; }},
      {"sub", [](R, double a, double b) { return a - b; }},
      {"mul", [](R, double a, double b) { return a * b; }},
      {"div", [](R, double a, double b) { return a / b; }},
      {"pow", [](R, double a, double b) { return std::pow(a, b); }},
      {"minimum", [](R, double a, double b) { return std::isnan(b) ? b : std::min(a, b); }},
      {"maximum", [](R, double a, double b) { return std::isnan(b) ? b : std::max(a, b); }},
      {"floor_div", [](R, double a, double b) { return std::floor(a / b); }},
      {"remainder", [](R, double a, double b) { return a - b * std::floor(a / b); }},
      {"equal", [](R, double a, double b) { return a == b ? 1.0 : 0.0; }},
      {"less", [](R, double a, double b) { return a < b ? 1.0 : 0.0; }},
      {"exp", [](R, double x, double) { return std::exp(x); }},
      {"log", [](R, double x, double) { return std::log(x); }},
      {"sqrt", [](R, double x, double) { return std::sqrt(x); }},
      {"relu", [](R, double x, double) { return std::isnan(x) ? x : std::fmax(x, 0.0); }},
      {"sigmoid", [](R r, double x, double) { return Logistic(r, x); }},
      {"tanh", [](R, double x, double) { return std::tanh(x); }},
      {"gelu", [](R r, double x, double) { return x * Phi(r, x); }},
      {"gelu_tanh", [](R r, double x, double) { return x * r.F32(1 + CubicTanh(r, x)) / 2; }},
      {"silu", [](R r, double x, double) { return x * Logistic(r, x); }},
      {"relu'", [](R, double x, double d) { return x > 0 || std::isnan(x) ? d : 0; }},
      {"sigmoid'",
       [](R r, double x, double d) { return r.F32(d * (1 - Logistic(r, x))) * Logistic(r, x); }},
      {"tanh'",
       [](R r, double x, double d) { return d * (1 - r.F32(std::pow(r.F32(std::tanh(x)), 2))); }},
      {"gelu'",
       [](R r, double x, double d) {
         return d * r.F32(Phi(r, x) + x * r.F32(std::exp(-x * x / 2) * kRootTwoOverPi / 2));
       }},
      {"gelu_tanh'",
       [](R r, double x, double d) {
         const double t = CubicTanh(r, x);
         const double inner = r.F32(kRootTwoOverPi * (1 + 3 * 0.044715 * x * x));
         return d * r.F32(r.F32(1 + t) / 2 + x / 2 * r.F32(1 - t * t) * inner);
       }},
      {"silu'",
       [](R r, double x, double d) {
         return r.F32(d * Logistic(r, x)) * r.F32(1 + x * (1 - Logistic(r, x)));
       }},
  };
  return formulas.at(name);
}

// The input's element that broadcasts to element `index` of the output.
inline double Operand(const ReferenceRequest& request, int input, int64_t index) {
  const TensorSpec& in = request.problem.input(input);
  const TensorSpec& out = request.problem.output(0);
  int64_t offset = 0;
  int64_t stride = 1;
  for (int axis = -1; axis >= -in.rank(); --axis) {
    if (in.dim(axis) != 1) offset += index % out.dim(axis) * stride;
    index /= out.dim(axis);
    stride *= in.dim(axis);
  }
  return request.Load(input, offset);
}

// The i32 that has the low bits of a whole number.
inline double Wrapped(double x) { return x - 0x1p32 * std::floor((x + 0x1p31) / 0x1p32); }

// The cases keep integer results below 2^53, where float64 is exact.
inline std::vector<double> Pointwise(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  std::string name = problem.op->name;
  if (problem.has_attr("activation")) name = problem.GetString("activation") + "'";
  if (name == "gelu" && problem.GetString("approximate") == "tanh") name = "gelu_tanh";
  const Formula formula = FormulaOf(name);
  const Rounding round(request);
  return ComputeElements(request, [&](int64_t i) {
    const double b = problem.inputs.size() > 1 ? Operand(request, 1, i) : 0;
    const double value = formula(round, Operand(request, 0, i), b);
    return problem.output(0).dtype == DType::kI32 ? Wrapped(value) : value;
  });
}

inline std::vector<double> Where(const ReferenceRequest& request) {
  return ComputeElements(
      request, [&](int64_t i) { return Operand(request, Operand(request, 0, i) != 0 ? 1 : 2, i); });
}

inline std::vector<double> IsIn(const ReferenceRequest& request) {
  return ComputeElements(request, [&](int64_t i) {
    for (int64_t j = 0; j < request.problem.input(1).elements(); ++j) {
      if (request.Load(1, j) == request.Load(0, i)) return 1.0;
    }
    return 0.0;
  });
}

inline std::vector<double> Clamp(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  return ComputeElements(request, [&](int64_t i) {
    double x = request.Load(0, i);
    if (problem.has_attr("min")) x = std::max(x, problem.GetFloat("min"));
    if (problem.has_attr("max")) x = std::min(x, problem.GetFloat("max"));
    return RoundTo(problem.output(0).dtype, x);
  });
}

// The harness rounds, truncates and saturates the result.
inline std::vector<double> Cast(const ReferenceRequest& request) {
  const bool wraps = !IsFloat(request.problem.input(0).dtype);
  const DType to = request.problem.output(0).dtype;
  return ComputeElements(request, [&](int64_t i) -> double {
    const double x = request.Load(0, i);
    if (wraps && to == DType::kU8) return x - 256 * std::floor(x / 256);
    if (wraps && to == DType::kI32) return Wrapped(x);
    return RoundTo(to, x);
  });
}

inline std::vector<double> Dropout(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const double p = problem.GetBool("training") ? problem.GetFloat("p") : 0;
  int64_t seed = problem.has_attr("seed") ? problem.GetInt("seed") : 0;
  if (problem.has_input(1)) seed = static_cast<int64_t>(request.Load(1, 0));
  const Rounding round(request);
  return ComputeElements(request, [&](int64_t i) {
    const auto draw =
        static_cast<uint32_t>(RandomBits(static_cast<uint64_t>(seed), i / 2) >> (i % 2 * 32));
    return request.Load(0, i) * (draw * 0x1p-32 < p ? 0 : round.F32(1 / (1 - p)));
  });
}

inline std::vector<double> Sgd(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const Rounding r(request);
  const double momentum = r.F32(problem.GetFloat("momentum"));
  const double decay = r.F32(problem.GetFloat("weight_decay"));
  const double rate = r.F32(problem.GetFloat("lr"));
  return ComputeElements(request, [&](int64_t i) {
    const double param = request.Load(0, i);
    double grad = r.F32(request.Load(1, i) + (decay == 0 ? 0 : decay * param));
    if (problem.has_input(2)) {
      const double buffer = r.F32(r.F32(momentum * request.Load(2, i)) + grad);
      if (request.result == "momentum_buffer") return buffer;
      grad = problem.GetBool("nesterov") ? r.F32(grad + momentum * buffer) : buffer;
    }
    return param - r.F32(rate * grad);
  });
}

inline std::vector<double> Adam(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const Rounding r(request);
  const double beta1 = problem.GetFloat("beta1");
  const double beta2 = problem.GetFloat("beta2");
  const double rate = problem.GetFloat("lr");
  const double decay = problem.GetFloat("weight_decay");
  const auto step = static_cast<double>(problem.GetInt("step"));
  return ComputeElements(request, [&](int64_t i) {
    double param = request.Load(0, i);
    double grad = request.Load(1, i);
    if (problem.GetBool("decoupled_weight_decay")) {
      param = r.F32(param * r.F32(1 - rate * decay));
    } else if (decay != 0) {
      grad = r.F32(grad + decay * param);
    }
    const double m = r.F32(r.F32(r.F32(beta1) * request.Load(2, i)) + r.F32(1 - beta1) * grad);
    const double v =
        r.F32(r.F32(r.F32(beta2) * request.Load(3, i)) + r.F32(1 - beta2) * grad * grad);
    if (request.result != "param") return request.result == "exp_avg" ? m : v;
    const double root = r.F32(r.F32(std::sqrt(v)) / std::sqrt(1 - std::pow(beta2, step)));
    const double m_hat = r.F32(m / (1 - std::pow(beta1, step)));
    return param - r.F32(rate * m_hat / r.F32(root + problem.GetFloat("eps")));
  });
}

}  // namespace kernelserve::elementwise::reference
