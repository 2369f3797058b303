// Plans the Hopper prefill kernel: picks a shape and a schedule, and describes the tensors to TMA.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/ops/attention/sequence.h"
#include "kernels/ops/attention/sm90/prefill.h"
#include "kernels/ops/attention/sm90/prefill_aligned.h"

namespace kernelserve::attention::prefill {

// Positions and task numbers are 32-bit, with room to add a tile or a grid.
inline constexpr int64_t kMaxCount = int64_t{1} << 30;

std::vector<std::string> ConfigNames(std::span<const Variant> variants);

// Declines f32, and a call of attention that is empty or too large.
Status CheckSizes(const Problem& problem, const Params& p);

struct TokenAxes {
  int channels;
  int64_t tokens;
  int64_t heads;
  int64_t outer;
  Strides strides;
};

Result<TokenMap> MakeTokenMap(const void* data, DType dtype, const TokenAxes& axes, int box);

// Everything about a launch but its pointers.
class Launcher {
 public:
  // Computes only these query `heads` of a call of attention that has passed CheckSizes.
  static Result<Launcher> Make(const Problem& problem, const Params& p, Range heads,
                               std::span<const Variant> variants, const DeviceInfo& device,
                               const std::string& config);

  std::string config() const;
  int64_t workspace_bytes() const { return workspace_.bytes(); }
  double EstimateTime(const Problem& problem, const DeviceInfo& device) const;

  Status operator()(const LaunchArgs& launch, const IndexArray& num_targets = {},
                    const Pointwise& pointwise = {}) const;

 private:
  Status PlanSchedule(Range heads, const DeviceInfo& device);

  Variant variant_ = {};
  Args args_ = {};
  gpu::Grid grid_;
  bool claims_ = false;  // Whether blocks claim tasks from a counter.
  BufferLayout workspace_;
  int64_t claimed_at_ = 0;
  int64_t order_at_ = 0;
  AlignedCopies copies_;
};

}  // namespace kernelserve::attention::prefill
