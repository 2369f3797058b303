#pragma once

#include "kernels/core/kernel.h"
#include "kernels/ops/mxfp8/op.h"

namespace kernelserve::mxfp8 {

// The portable GEMM, to follow one in bf16. It does nothing while the uint32_t at `inexact_at`
// in the workspace is 0, and keeps a GroupTable at the workspace's start.
Result<Plan> PlanExactRedo(const GemmParams& params, int64_t inexact_at, const DeviceInfo& device);

}  // namespace kernelserve::mxfp8
