#include "kernels/ops/topk_softmax/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/ops/gemm/reference.h"
#include "kernels/ops/topk_softmax/op.h"

namespace kernelserve::topk_softmax {
namespace {

void ComputeRow(const ReferenceRequest& request, int64_t row, std::span<double> out) {
  const int64_t experts = request.problem.input(kLogits).dim(-1);
  const auto logit = [&](int64_t expert) { return request.Load(kLogits, row * experts + expert); };
  std::vector<int64_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int64_t a, int64_t b) {
    if (std::isnan(logit(a)) != std::isnan(logit(b))) return std::isnan(logit(a));
    return logit(a) > logit(b) || (!(logit(a) < logit(b)) && a < b);
  });
  if (request.result == "ids") {
    std::copy_n(order.begin(), out.size(), out.begin());
    return;
  }
  const auto rounded = [&](double value) {
    return request.arithmetic == Arithmetic::kPlain ? static_cast<float>(value) : value;
  };
  const auto term = [&](int64_t expert) {
    return rounded(std::exp(rounded(logit(expert) - logit(order[0]))));
  };
  if (request.problem.GetBool("renormalize")) order.resize(out.size());
  double sum = 0;
  for (const int64_t expert : order) sum = rounded(sum + term(expert));
  for (size_t j = 0; j < out.size(); ++j) out[j] = term(order[j]) / sum;
}

}  // namespace

std::vector<double> Reference(const ReferenceRequest& request) {
  return gemm::ComputeRows(
      request, request.problem.GetInt("k"),
      [&](int64_t row, std::span<double> out) { ComputeRow(request, row, out); });
}

}  // namespace kernelserve::topk_softmax
