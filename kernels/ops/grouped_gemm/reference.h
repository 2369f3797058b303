#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::grouped_gemm {

// Gives the expert that a row of x belongs to, by the valid sizes in input `split_sizes`. For a
// row after the last expert's, it gives the number of experts.
inline std::function<int64_t(int64_t)> ExpertFinder(const ReferenceRequest& request,
                                                    int split_sizes) {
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

}  // namespace kernelserve::grouped_gemm
