// The tile loop runs any variant of attention in f32, on the CPU or on any GPU. It makes one pass
// over the tiles of scores for each result, and needs no atomics. tasks.h cuts a pass into tasks,
// scores.h has the arithmetic on one score, and cpu.cc and block.cuh run a task.
#pragma once

#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention::tile_loop {

Result<Plan> PlanOnCpu(const Variant& variant, const DeviceInfo& device, const PlanOptions& = {});
Result<Plan> PlanOnGpu(const Variant& variant, const DeviceInfo& device, const PlanOptions& = {});

// Fills p.statistics from the given lse and out, on a GPU.
Status LaunchGivenStatistics(const VariantParams& p, Stream* stream);

}  // namespace kernelserve::attention::tile_loop
