// attention with precision="mxfp8". It needs each softmax before it can round the probabilities, so
// it runs as two sweeps of the main loop in attention_relatives.
#pragma once

#include "kernels/core/kernel.h"

namespace kernelserve::attention {

// A kernel must then decline, or return one of the plans below.
inline bool WantsMxfp8(const Problem& problem) {
  return problem.has_attr("precision") && problem.GetString("precision") == "mxfp8";
}

Result<Plan> PlanMxfp8OnCpu(const Problem& problem, const DeviceInfo& device);
Result<Plan> PlanMxfp8OnGpu(const Problem& problem, const DeviceInfo& device);

}  // namespace kernelserve::attention
