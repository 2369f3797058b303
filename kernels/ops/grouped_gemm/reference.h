#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::grouped_gemm {

std::vector<double> Reference(const ReferenceRequest& request);

// Gives the expert that a row of x belongs to, by the valid sizes in input `split_sizes`. For a
// row after the last expert's, it gives the number of experts.
std::function<int64_t(int64_t row)> ExpertFinder(const ReferenceRequest& request, int split_sizes);

}  // namespace kernelserve::grouped_gemm
