// The GPU plans that add shares with the other elementwise operators.
#pragma once

#include "kernels/core/kernel.h"

namespace kernelserve::elementwise {

// For a problem that IsExact.
Plan PlanExactOnGpu(const Problem& problem, const DeviceInfo& device);
// For any other that has an output.
Plan PlanPointwiseOnGpu(const Problem& problem, const DeviceInfo& device);

}  // namespace kernelserve::elementwise
