// The tile loop runs any variant of attention in f32, on the CPU or on any GPU. It makes one pass
// over the tiles of scores for each result, and needs no atomics. tasks.h cuts a pass into tasks,
// scores.h has the arithmetic on one score, and cpu.cc and block.cuh run a task.
#pragma once

#include <string>

#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention::tile_loop {

Plan PlanOnCpu(const Variant& variant, const DeviceInfo& device);
Plan PlanOnGpu(const Variant& variant, const DeviceInfo& device);

// These register OP.cpu and OP.portable.
bool RegisterCpuKernel(const std::string& op, MakeVariant make);
bool RegisterPortableKernel(const std::string& op, MakeVariant make);

}  // namespace kernelserve::attention::tile_loop
