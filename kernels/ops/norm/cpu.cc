#include "kernels/lib/reduce/cpu.h"

#include "kernels/lib/cpu/host_elements.h"
#include "kernels/ops/norm/epilogue.h"

namespace kernelserve::reduction::norm {
namespace {

template <typename State>
Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const Norm norm(problem);
  const ReduceShape shape = norm.shape();
  BufferLayout workspace = CoefficientArrays::Workspace(shape);
  const CpuReducer<State> reducer(shape, workspace);
  Plan plan = CpuPlan(problem, shape, device, workspace, [=](const LaunchArgs& args) {
    const Epilogue<HostElements> epilogue = {norm.Bind(args), {shape, args}};
    if (norm.kind() == Kind::kBatchInference) {
      for (int64_t i = 0; i < shape.results; ++i) epilogue.FromRunningStatistics(i);
    } else {
      reducer.Run(args, RunsOf(epilogue.p.x), epilogue);
    }
    ApplyOnCpu<Affine>(epilogue.p, epilogue.arrays);
  });
  return norm.AddResidualFirst(std::move(plan), problem, device);
}

const bool kRegistered = RegisterCpu("layer_norm", PlanCpu<WelfordOf<double>>) &&
                         RegisterCpu("batch_norm", PlanCpu<WelfordOf<double>>) &&
                         RegisterCpu("rms_norm", PlanCpu<Scalar<SumOfSquares, double>>);

}  // namespace
}  // namespace kernelserve::reduction::norm
