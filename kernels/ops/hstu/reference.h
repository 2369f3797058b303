#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::hstu {

std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::hstu
