#include "kernels/lib/reduce/cpu.h"

#include "kernels/lib/cpu/host_elements.h"
#include "kernels/ops/loss/op.h"

namespace kernelserve::reduction::loss {
namespace {

LoadRun Differences(TensorRef x, TensorRef target) {
  return [=](int64_t first, int64_t count, float* values) {
    Floats targets;
    ToFloats(x.data, x.dtype, first, count, values);
    ToFloats(target.data, target.dtype, first, count, targets.data());
    row_math::Add(row_math::Row(values, count), targets.data(), -1);
  };
}

Result<Plan> PlanMse(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const ReduceShape shape = AllElements(problem);
  const Operands operands(problem);
  const Reduction reduction = ReductionOf(problem);
  const float divisor = MseDivisor(problem);
  BufferLayout workspace;
  const CpuReducer<Scalar<SumOfSquares, double>> reducer(shape, workspace);
  return CpuPlan(problem, shape, device, workspace, [=](const LaunchArgs& args) {
    const LoadRun differences =
        Differences(operands.input(args, kX), operands.input(args, kTarget));
    const TensorRef out = operands.output(args, kOut);
    if (reduction == Reduction::kNone) {
      MapRuns(shape, differences, out, [](const RowRun& run, Floats& values) {
        for (int64_t i = 0; i < run.count; ++i) values[i] *= values[i];
      });
    } else {
      reducer.Run(args, differences, [&](int64_t /*result*/, const auto& state) {
        StoreElement(out.data, out.dtype, 0, state.value / divisor);
      });
    }
    if (args.outputs[kGrad] == nullptr) return;
    MapRuns(shape, differences, operands.output(args, kGrad),
            [scale = 2 / divisor](const RowRun& run, Floats& values) {
              row_math::Affine(row_math::Row(values.data(), run.count), scale);
            });
  });
}

Result<Plan> PlanCrossEntropy(const Problem& problem, const DeviceInfo& device,
                              const PlanOptions& /*options*/) {
  const CrossEntropy entropy(problem);
  const Reduction reduction = ReductionOf(problem);
  BufferLayout workspace = CoefficientArrays::Workspace(entropy.shape);
  const CpuReducer<OnlineSoftmaxOf<double>> reducer(entropy.shape, workspace);
  return CpuPlan(problem, entropy.shape, device, workspace, [=](const LaunchArgs& args) {
    const CrossEntropyParams p = entropy.Bind(args);
    const TensorRef out = entropy.operands.output(args, kOut);
    const ErrorWord bad = p.classes.FindBad(p.targets);
    if (bad.code != 0) ReportError(args.error, bad.code, bad.position, bad.value);
    reducer.Run(args, RunsOf(p.logits), SoftmaxEpilogue{p.softmax});

    double sum = 0;
    double counted = 0;
    for (int64_t row = 0; row < p.shape.results; ++row) {
      const int64_t target = p.Target(row);
      const float loss = p.Loss<HostElements>(row, target);
      if (reduction == Reduction::kNone) StoreElement(out.data, out.dtype, row, loss);
      sum += loss;
      counted += p.Counts(target) ? 1 : 0;
    }
    const double divisor = reduction == Reduction::kMean ? counted : 1;
    if (reduction != Reduction::kNone) StoreElement(out.data, out.dtype, 0, sum / divisor);

    const TensorRef grad = entropy.operands.output(args, kGrad);
    if (grad.data == nullptr) return;
    const auto scale = static_cast<float>(1 / divisor);
    MapRuns(p.shape, RunsOf(p.logits), grad, [&](const RowRun& run, Floats& values) {
      ApplyFormula(Probability(), p.softmax, run, values.data());
      for (int64_t i = 0; i < run.count; ++i) {
        values[i] = p.Gradient(values[i], run.position(i), p.Target(run.result(i)), scale);
      }
    });
  });
}

const bool kRegistered =
    RegisterCpu("mse_loss", PlanMse) && RegisterCpu("cross_entropy", PlanCrossEntropy);

}  // namespace
}  // namespace kernelserve::reduction::loss
