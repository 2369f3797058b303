// Lets the kernels of a plan for the Launcher read its caller's views where they lie.
#pragma once

#include <map>
#include <vector>

#include "server/engine/plan/plan.h"

namespace kernelserve::engine {

// By a call's input: the strides, in elements, of each one that is not dense.
using InputStrides = std::map<int, Shape>;

// Plans the steps that read those inputs again, each with the kernel that it has, so a view never
// costs a step its best kernel. Gives the inputs that some kernel cannot follow, of which the
// caller must bind dense copies.
std::vector<int> FollowStrides(const DeviceInfo& device, InputStrides strides, ProgramPlan& plan);

}  // namespace kernelserve::engine
