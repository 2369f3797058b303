#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::moe {

std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::moe
