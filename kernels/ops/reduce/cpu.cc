#include "kernels/lib/reduce/cpu.h"

#include "kernels/ops/reduce/op.h"

namespace kernelserve::reduction::reduce {
namespace {

template <typename Op>
Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const ReduceShape shape = ShapeAlongAxis(problem);
  const Operands operands(problem);
  const double divisor = DivisorOf(problem);
  BufferLayout workspace;
  const CpuReducer<Scalar<Op, double>> reducer(shape, workspace);
  return CpuPlan(problem, shape, device, workspace, [=](const LaunchArgs& args) {
    const TensorRef out = operands.output(args, 0);
    reducer.Run(args, RunsOf(operands.input(args, 0)), [&](int64_t row, const auto& state) {
      StoreElement(out.data, out.dtype, row, state.value / divisor);
    });
  });
}

const bool kRegistered = RegisterCpu("sum", PlanCpu<Sum>) && RegisterCpu("mean", PlanCpu<Sum>) &&
                         RegisterCpu("max", PlanCpu<Max>);

}  // namespace
}  // namespace kernelserve::reduction::reduce
