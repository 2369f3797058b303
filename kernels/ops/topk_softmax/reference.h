#pragma once

#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::topk_softmax {

std::vector<double> Reference(const ReferenceRequest& request);

}  // namespace kernelserve::topk_softmax
