// Registers OP.sm90 for a variant of attention.
#pragma once

#include <string>

#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention::hopper {

// On the prefill kernel, with pointwise.cuh as its score function where a head has no softmax.
bool RegisterForwardKernel(const std::string& op, MakeVariant make);
bool RegisterBackwardKernel(const std::string& op, MakeVariant make);

}  // namespace kernelserve::attention::hopper
