// Registers the Hopper kernels of the backward operators.
#pragma once

#include <string>

#include "kernels/lib/backward/sequence.h"

namespace kernelserve::backward::hopper {

// OP.sm90, which declines a problem whose whole tensors do not fit in the workspace.
bool RegisterFused(const std::string& op, const char* doc, Sequence::Body body);

}  // namespace kernelserve::backward::hopper
