#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::add {

// The input's element that broadcasts to element `index` of the output.
double Operand(const ReferenceRequest& request, int input, int64_t index);

// Always in float64: the operator's tolerance does not depend on the plain computation.
std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::add
