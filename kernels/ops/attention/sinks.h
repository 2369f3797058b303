// A sink adds e^sink to a softmax's denominator, which is e^lse. So any kernel that gives lse can
// attend, and a pass over its output then applies the sinks.
#pragma once

#include <cmath>

#include "kernels/ops/attention/op.h"

namespace kernelserve::attention {

// The output as `rows` rows of `width` values, each for one query under one head.
struct SinkPass {
  int64_t rows;
  int64_t width;
  int64_t heads;
  int64_t tokens;
  bool heads_first;
  DType dtype;
  DType sink_dtype;
  void* out = nullptr;
  const float* lse = nullptr;
  const void* sinks = nullptr;

  template <typename Elements>
  KS_HOST_DEVICE float FactorOf(int64_t row) const {
    const int64_t head = (heads_first ? row / tokens : row) % heads;
    const int64_t token = row / heads;
    const float own =
        lse[heads_first ? row : (token / tokens * heads + head) * tokens + token % tokens];
    if (own == -INFINITY) return 0;  // The query sees no key.
    return 1 / (1 + expf(Elements::Load(sinks, sink_dtype, head) - own));
  }
};

// The device's best kernel for the problem without its sinks, and then `scale`.
Result<Plan> PlanWithSinks(const Problem& problem, const DeviceInfo& device,
                           const PlanOptions& options,
                           Status (*scale)(const SinkPass&, const LaunchArgs&));

}  // namespace kernelserve::attention
