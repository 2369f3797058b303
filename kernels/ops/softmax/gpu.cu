// softmax on any GPU. A contiguous row that fits in one block's registers is read once. Any other
// is read twice: by a Reducer for its row max and row sum, and then by LaunchApply.
#include "kernels/lib/reduce/apply.cuh"

namespace kernelserve::reduction::softmax {
namespace {

template <typename Tile>
__global__ void __launch_bounds__(Tile::kLaunchBound)
    SoftmaxKernel(const Split split, const TensorRef x, const TensorRef out) {
  gpu::PdlLaunchDependents();
  Tile row(split, x);
  const float scale = 1 / row.Exponentiate().row_sum;
  row.Map([scale](float exponential) { return exponential * scale; });
  row.Store(out);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const ReduceShape shape = ShapeAlongAxis(problem);
  const Operands operands(problem);
  const DType dtype = problem.input(0).dtype;
  const Access access = ChooseAccess(shape, dtype, problem.output(0).dtype);
  const Split split = Reducer<OnlineSoftmax>::SplitOf(shape, device);
  Plan plan = {.estimated_seconds = SecondsOfPasses(3, split, dtype, device)};
  if (shape.fits_in_registers()) {
    const auto kernel =
        DispatchTile(access, dtype, [&]<typename Tile>() { return &SoftmaxKernel<Tile>; });
    plan.launch = [=](const LaunchArgs& args) {
      return gpu::Launch(kernel, RowGrid(split), args.stream, split, operands.input(args, 0),
                         operands.output(args, 0));
    };
    return plan;
  }
  BufferLayout workspace = CoefficientArrays::Workspace(shape);
  const Reducer<OnlineSoftmax> reducer(split, device, workspace);
  plan.workspace_bytes = workspace.bytes();
  plan.launch = [=](const LaunchArgs& args) -> Status {
    const ApplyParams p = {shape, operands.input(args, 0), operands.output(args, 0)};
    const CoefficientArrays arrays(shape, args);
    KS_RETURN_IF_ERROR(reducer.Run(args, p.x, access, SoftmaxEpilogue{arrays}));
    return LaunchApply<Probability>(p, access, arrays, args.stream);
  };
  return plan;
}

const bool kRegistered = RegisterPortable("softmax", PlanPortable);

}  // namespace
}  // namespace kernelserve::reduction::softmax
