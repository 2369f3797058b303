#include "kernels/ops/grouped_gemm/reference.h"

#include <algorithm>
#include <utility>

#include "kernels/ops/gemm/reference.h"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::grouped_gemm {

std::function<int64_t(int64_t)> ExpertFinder(const ReferenceRequest& request, int split_sizes) {
  std::vector<int64_t> ends(request.problem.input(split_sizes).dim(0));
  int64_t end = 0;
  for (int64_t expert = 0; expert < std::ssize(ends); ++expert) {
    end += static_cast<int64_t>(request.Load(split_sizes, expert));
    ends[expert] = end;
  }
  return [ends = std::move(ends)](int64_t row) {
    return std::ranges::upper_bound(ends, row) - ends.begin();
  };
}

std::vector<double> Reference(const ReferenceRequest& request) {
  const TensorSpec& x = request.problem.input(kX);
  const int64_t k = x.dim(1);
  const int64_t n = request.problem.output(0).dim(1);
  const auto expert_of = ExpertFinder(request, kSplitSizes);
  return gemm::ComputeRows(request, n, [&](int64_t row, std::span<double> out) {
    const int64_t expert = expert_of(row);
    if (expert == request.problem.input(kSplitSizes).dim(0)) return;
    std::vector<double> left(k);
    for (int64_t l = 0; l < k; ++l) left[l] = request.Load(kX, row * k + l);
    for (int64_t j = 0; j < n; ++j) {
      const auto weight = [&](int64_t l) {
        return LoadElement(request.inputs[kW], x.dtype, (expert * n + j) * k + l);
      };
      out[j] = gemm::Stored(request, gemm::Dot(request.arithmetic, left, weight));
    }
  });
}

}  // namespace kernelserve::grouped_gemm
