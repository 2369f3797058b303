// One call on a device, from host tensors to host tensors, for tests.
#pragma once

#include <string>
#include <string_view>

#include "kernels/core/kernel.h"
#include "kernels/harness/host_call.h"

namespace kernelserve {

struct CallResults {
  std::string kernel;   // The one that ran.
  HostTensors results;  // The outputs, and the inputs that were changed in place.
};

// Runs under the selftest's guards, where a fault is INTERNAL. `kernel` and the limit are as in
// Registry::Select.
Result<CallResults> RunCall(Device& device, const HostCall& call, std::string_view kernel = {},
                            int64_t workspace_limit = PlanOptions().workspace_limit);

}  // namespace kernelserve
