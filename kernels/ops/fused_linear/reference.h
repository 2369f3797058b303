#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::fused_linear {

std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::fused_linear
