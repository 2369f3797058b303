#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::kv_append {

std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::kv_append
