#include "kernels/ops/moe/reference.h"

#include <cmath>

#include "kernels/ops/gemm/reference.h"
#include "kernels/ops/moe/op.h"
#include "kernels/ops/mxfp8/reference.h"

namespace kernelserve::moe {
namespace {

using gemm::Stored;

// One expert's matrix in input `weights`, times a vector.
std::vector<double> Project(const ReferenceRequest& request, int weights, int scale, int64_t expert,
                            const std::vector<double>& vector) {
  const int64_t rows = request.problem.input(weights).dim(1);
  std::vector<double> projected(rows);
  for (int64_t i = 0; i < rows; ++i) {
    const std::vector<double> w = mxfp8::ReadRow(request, weights, scale, rows, expert * rows + i);
    projected[i] =
        Stored(request, gemm::Dot(request.arithmetic, vector, [&](int64_t l) { return w[l]; }));
  }
  return projected;
}

std::vector<double> RunExpert(const ReferenceRequest& request, int64_t expert,
                              const std::vector<double>& x) {
  const std::vector<double> gate_up = Project(request, kGateUp, kGateUpScale, expert, x);
  std::vector<double> activations(gate_up.size() / 2);
  for (size_t i = 0; i < activations.size(); ++i) {
    const double gate = Stored(request, gate_up[i] / (1 + std::exp(-gate_up[i])));
    activations[i] = Stored(request, gate * gate_up[activations.size() + i]);
  }
  return Project(request, kDown, kDownScale, expert, activations);
}

void ComputeToken(const ReferenceRequest& request, int64_t token, std::span<double> out) {
  const int64_t choices = request.problem.input(kIds).dim(1);
  std::vector<double> x(out.size());
  for (int64_t l = 0; l < std::ssize(x); ++l) x[l] = request.Load(kX, token * std::ssize(x) + l);
  for (int64_t pair = token * choices; pair < (token + 1) * choices; ++pair) {
    const auto expert = static_cast<int64_t>(request.Load(kIds, pair));
    if (expert == -1) continue;
    const std::vector<double> result = RunExpert(request, expert, x);
    for (size_t l = 0; l < out.size(); ++l) {
      out[l] += Stored(request, request.Load(kWeights, pair) * result[l]);
      if (request.arithmetic == Arithmetic::kPlain) out[l] = static_cast<float>(out[l]);
    }
  }
}

}  // namespace

std::vector<double> Reference(const ReferenceRequest& request) {
  return gemm::ComputeRows(
      request, request.problem.output(0).dim(1),
      [&](int64_t token, std::span<double> out) { ComputeToken(request, token, out); });
}

}  // namespace kernelserve::moe
