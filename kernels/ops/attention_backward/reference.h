#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::attention_backward {

std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::attention_backward
