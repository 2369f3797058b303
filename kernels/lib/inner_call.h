// A call of another operator inside a kernel, on the device's best kernel for it.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

#include "kernels/core/kernel.h"
#include "kernels/core/registry.h"

namespace kernelserve {

class InnerCall {
 public:
  static Result<InnerCall> Make(std::string_view op, const NamedSpecs& inputs, const Attrs& attrs,
                                const DeviceInfo& device, int64_t workspace_limit);

  const Kernel& kernel() const { return *planned_.kernel; }
  double estimated_seconds() const { return planned_.plan.estimated_seconds; }
  // Has room for packed weights too: an inner call packs them on every launch.
  int64_t workspace_bytes() const;

  // Runs on the stream of `outer`, with its error word, and its workspace from `workspace_at` on.
  // The inputs are in the inner operator's order.
  Status Launch(const LaunchArgs& outer, const std::array<void*, kMaxInputs>& inputs, void* out,
                int64_t workspace_at) const;

 private:
  explicit InnerCall(PlannedKernel planned) : planned_(std::move(planned)) {}

  int64_t packed_at() const { return RoundUp(planned_.plan.workspace_bytes, kAlignment); }

  PlannedKernel planned_;
};

}  // namespace kernelserve
