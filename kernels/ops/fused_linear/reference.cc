#include "kernels/ops/fused_linear/reference.h"

#include <cmath>

#include "kernels/harness/reference_tools.h"
#include "kernels/ops/fused_linear/op.h"
#include "kernels/ops/gemm/reference.h"

namespace kernelserve::fused_linear {
namespace {

// The plain computation rounds before and after the norm's weight, as Llama's definition does.
std::vector<double> NormalisedRow(const ReferenceRequest& request, int64_t row) {
  const Problem& problem = request.problem;
  const Rounding r(request);
  const int64_t k = problem.input(kX).dim(-1);
  std::vector<double> x(k);
  double squares = 0;
  for (int64_t l = 0; l < k; ++l) {
    x[l] = request.Load(kX, row * k + l);
    squares = r.F32(squares + x[l] * x[l]);
  }
  if (!problem.has_input(kNormWeight)) return x;
  const double rms = r.F32(std::sqrt(squares / static_cast<double>(k) + problem.GetFloat("eps")));
  for (int64_t l = 0; l < k; ++l) {
    x[l] = r.Stored(r.Stored(x[l] / rms) * request.Load(kNormWeight, l));
  }
  return x;
}

}  // namespace

std::vector<double> Reference(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const std::string& gate = problem.GetString("gate");
  const DType dtype = problem.input(kX).dtype;
  const int64_t n = problem.output(0).dim(-1);
  const int64_t k = problem.input(kX).dim(-1);
  const auto stored = [&](double value) { return gemm::Stored(request, value); };
  return ComputeRows(request, n, [&](int64_t row, std::span<double> out) {
    const std::vector<double> x = NormalisedRow(request, row);
    const auto linear = [&](int64_t j) {
      const double sum = gemm::Dot(request.arithmetic, x, [&](int64_t l) {
        return LoadElement(request.inputs[kWeight], dtype, j * k + l);
      });
      return stored(sum + (problem.has_input(kBias) ? request.Load(kBias, j) : 0));
    };
    for (int64_t j = 0; j < n; ++j) {
      out[j] = linear(j);
      if (gate != "none") out[j] = stored(stored(gemm::Activated(gate, out[j])) * linear(n + j));
      if (problem.has_input(kResidual)) {
        out[j] = stored(out[j] + request.Load(kResidual, row * n + j));
      }
    }
  });
}

}  // namespace kernelserve::fused_linear
