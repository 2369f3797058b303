// The CPU kernel of any elementwise operator on two broadcast inputs.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/binary_layout.h"
#include "kernelserve/convert.h"

namespace kernelserve {
namespace binary_detail {

inline constexpr int64_t kRun = 1024;
using Run = std::array<float, kRun>;

inline void Load(const void* data, DType dtype, int64_t first, int64_t stride, int64_t count,
                 Run& run) {
  ToFloats(data, dtype, first, stride == 0 ? 1 : count, run.data());
  if (stride == 0) std::fill_n(run.begin() + 1, count - 1, run[0]);
}

template <typename Op>
void Apply(const BinaryLayout& layout, const LaunchArgs& args, int64_t begin, int64_t end) {
  const BinaryLayout::Axis& inner = layout.axes[0];
  Run a;
  Run b;
  while (begin < end) {
    const int64_t count = std::min({kRun, end - begin, inner.size - begin % inner.size});
    const BinaryLayout::Offsets at = layout.Locate(begin);
    Load(args.inputs[0], layout.dtype, at.a, inner.stride.a, count, a);
    Load(args.inputs[1], layout.dtype, at.b, inner.stride.b, count, b);
    for (int64_t i = 0; i < count; ++i) a[i] = Op()(a[i], b[i]);
    FromFloats(a.data(), count, args.outputs[0], layout.out_dtype, begin);
    begin += count;
  }
}

}  // namespace binary_detail

// For Kernel::plan. Op()(float, float) gives an element.
template <typename Op>
Result<Plan> PlanBinaryOnCpu(const Problem& problem, const DeviceInfo& device,
                             const PlanOptions& /*options*/) {
  return Plan{.estimated_seconds = 2 * EstimateSeconds(problem.cost, device, 0.01),
              .launch = OnCpuStream([layout = BinaryLayoutOf(problem)](const LaunchArgs& args) {
                ParallelRanges(layout.elements, 1 << 16, [&](int64_t begin, int64_t end) {
                  binary_detail::Apply<Op>(layout, args, begin, end);
                });
              })};
}

}  // namespace kernelserve
