#include <algorithm>
#include <array>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/cpu/row_math.h"
#include "kernels/ops/gated_product/op.h"

namespace kernelserve::gated_product {
namespace {

// The outputs from `begin` to `end`.
void RunRange(const Params& p, const LaunchArgs& args, int64_t begin, int64_t end) {
  constexpr int64_t kRun = 1024;
  std::array<float, kRun> gates = {};
  std::array<float, kRun> ups = {};
  for (int64_t count = 0; begin < end; begin += count) {
    count = std::min({kRun, end - begin, p.n - begin % p.n});
    const int64_t first = p.GateIndex(begin / p.n, begin % p.n);
    const row_math::Row values(gates.data(), count);
    row_math::Load(args.inputs[kX], p.dtype, first, values);
    row_math::Load(args.inputs[p.up], p.dtype, first + p.up_offset, std::span(ups).first(count));
    row_math::ApplyGate(p.gate, values, ups.data());
    row_math::Store(values, args.outputs[0], p.dtype, begin);
  }
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 0.002),
              .launch = OnCpuStream([p = ParamsOf(problem)](const LaunchArgs& args) {
                ParallelRanges(p.rows * p.n, 1 << 14,
                               [&](int64_t begin, int64_t end) { RunRange(p, args, begin, end); });
              })};
}

const bool kRegistered = RegisterCpuKernel("gated_product", "Threaded.", PlanCpu);

}  // namespace
}  // namespace kernelserve::gated_product
