#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::trimul {

// Always in float64: the operator's tolerance does not depend on the plain computation.
std::vector<double> Reference(const ReferenceRequest& request);

// A grid of pairs (i, j), since each distinct i or j costs the reference N projections.
std::vector<int64_t> SamplePairs(const Problem& problem, int64_t effort);

}  // namespace kernelserve::trimul
