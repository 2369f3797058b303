// The CPU and portable kernels, as steps and calls of other operators. They take every problem.
#pragma once

#include "kernels/lib/pairformer/gated_attention.h"

namespace kernelserve::attention_pair_bias {

// These two serve attention_pair_bias and gated_attention.
pairformer::GatedAttention LayerOf(const Problem& problem);
Result<Plan> Compose(pairformer::StepRunner run, const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& options);
Result<Plan> ComposeBias(pairformer::StepRunner run, const Problem& problem,
                         const DeviceInfo& device, const PlanOptions& options);

}  // namespace kernelserve::attention_pair_bias
