#include "kernels/lib/reduce/cpu.h"

namespace kernelserve::reduction::softmax {
namespace {

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const ReduceShape shape = ShapeAlongAxis(problem);
  const Operands operands(problem);
  BufferLayout workspace = CoefficientArrays::Workspace(shape);
  const CpuReducer<OnlineSoftmaxOf<double>> reducer(shape, workspace);
  return CpuPlan(problem, shape, device, workspace, [=](const LaunchArgs& args) {
    const ApplyParams p = {shape, operands.input(args, 0), operands.output(args, 0)};
    const CoefficientArrays arrays(shape, args);
    reducer.Run(args, RunsOf(p.x), SoftmaxEpilogue{arrays});
    ApplyOnCpu<Probability>(p, arrays);
  });
}

const bool kRegistered = RegisterCpu("softmax", PlanCpu);

}  // namespace
}  // namespace kernelserve::reduction::softmax
