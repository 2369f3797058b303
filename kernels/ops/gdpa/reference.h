#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::gdpa {

std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::gdpa
