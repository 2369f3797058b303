#pragma once

#include <cstdint>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::grouped_gemm {

std::vector<double> Reference(const ReferenceRequest& request);

// The expert that a row of x belongs to, by the valid sizes in input `split_sizes`.
int64_t ExpertOfRow(const ReferenceRequest& request, int split_sizes, int64_t row);

}  // namespace kernelserve::grouped_gemm
