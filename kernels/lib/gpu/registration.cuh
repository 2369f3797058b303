// Registers the usual kinds of GPU kernel. Any other fills in a Kernel for RegisterKernel.
#pragma once

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/core/registry.h"

namespace kernelserve::gpu {

// OP.portable, which takes every legal problem on any GPU.
inline bool RegisterPortableKernel(const std::string& op, const char* doc,
                                   const decltype(Kernel::plan)& plan,
                                   const std::vector<std::string>& configs = {}) {
  return RegisterKernel(
      {op, op + ".portable", doc, kBackend, "", kPortablePriority, configs, plan});
}

// OP.sm90, which goes first on Hopper and may decline a problem.
inline bool RegisterSm90Kernel(const std::string& op, const char* doc,
                               const decltype(Kernel::plan)& plan,
                               const std::vector<std::string>& configs = {}) {
  return RegisterKernel({op, op + ".sm90", doc, kBackend, "sm_90", kTunedPriority, configs, plan});
}

}  // namespace kernelserve::gpu
