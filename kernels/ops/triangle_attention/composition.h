// The CPU and portable kernels, as steps and calls of other operators. They take every problem.
#pragma once

#include "kernels/lib/pairformer/steps.h"

namespace kernelserve::triangle_attention {

Result<Plan> Compose(pairformer::StepRunner run, const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& options);
Result<Plan> ComposeCore(pairformer::StepRunner run, const Problem& problem,
                         const DeviceInfo& device, const PlanOptions& options);

}  // namespace kernelserve::triangle_attention
