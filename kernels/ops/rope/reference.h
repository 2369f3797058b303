#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::rope {

std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::rope
