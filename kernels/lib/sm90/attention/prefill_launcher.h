// Plans the Hopper prefill kernel: picks a shape and a schedule, and describes the tensors to TMA.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/attention/sequence.h"
#include "kernels/lib/sm90/attention/aligned_copies.h"
#include "kernels/lib/sm90/attention/prefill.h"

namespace kernelserve::attention::fmha::prefill {

std::vector<std::string> ConfigNames(std::span<const KernelConfig> configs);

// Everything about a launch but its pointers.
class Launcher {
 public:
  // Computes only these query `heads` of a call of attention that has passed CheckSizes.
  static Result<Launcher> Make(const Problem& problem, const Params& p, Range heads,
                               std::span<const KernelConfig> configs, const DeviceInfo& device,
                               const std::string& config);

  std::string config() const;
  int64_t workspace_bytes() const { return workspace_.bytes(); }
  double EstimateTime(const Problem& problem, const DeviceInfo& device) const;

  Status operator()(const LaunchArgs& launch, const IndexArray& num_targets = {},
                    const Pointwise& pointwise = {}) const;
  // On the tensors of `p`, which has the planned call's sizes, but may have other strides.
  Status LaunchOn(const Params& p, float2* statistics, const LaunchArgs& launch) const;

 private:
  Status PlanSchedule(Range heads, const DeviceInfo& device);
  Status Launch(Args& bound, const LaunchArgs& launch) const;

  KernelConfig config_ = {};
  Args args_ = {};
  gpu::Grid grid_;
  bool claims_ = false;  // Whether blocks claim tasks from a counter.
  BufferLayout workspace_;
  int64_t claimed_at_ = 0;
  int64_t order_at_ = 0;
  int64_t mask_blocks_at_ = 0;
  AlignedCopies copies_;
};

// For those heads of a variant that take a softmax.
inline Result<Launcher> PlanSoftmaxHeads(const Variant& call, const DeviceInfo& device) {
  const VariantParams& p = call.params;
  return Launcher::Make(call.as_attention(), p.base, {0, p.softmax_heads},
                        SoftmaxConfigs(p.base.dtype), device, "");
}

}  // namespace kernelserve::attention::fmha::prefill
