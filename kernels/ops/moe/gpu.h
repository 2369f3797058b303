// The steps around the GEMMs that every GPU kernel of moe shares.
#pragma once

#include "kernels/ops/moe/layer.h"

namespace kernelserve::moe {

// Checks the ids, and fills experts, sizes and rows.
Status SortOnGpu(const Params& params, const Buffers& buffers, const LaunchArgs& args);

// From hidden to out.
Status CombineOnGpu(const Params& params, const Buffers& buffers, const LaunchArgs& args);

// What those two take, beyond the time to move their bytes.
double GpuStepSeconds(const Params& params, const DeviceInfo& device);

}  // namespace kernelserve::moe
