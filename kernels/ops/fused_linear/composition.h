// fused_linear as calls of other operators, on any back end.
#pragma once

#include "kernels/core/kernel.h"

namespace kernelserve::fused_linear {

// Takes every problem.
Result<Plan> PlanComposition(const Problem& problem, const DeviceInfo& device,
                             const PlanOptions& options);

}  // namespace kernelserve::fused_linear
