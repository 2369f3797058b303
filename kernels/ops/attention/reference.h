#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::attention {

std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::attention
