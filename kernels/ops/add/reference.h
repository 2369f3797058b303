#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::add {

// Always in float64: the operator's tolerance does not depend on the plain computation.
std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::add
