// The norms on any GPU. A row of layer_norm or rms_norm that fits in one block's registers is read
// once. Longer rows and batch_norm's channels are read twice: by a Reducer, and then by
// LaunchApply.
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/reduce/apply.cuh"
#include "kernels/ops/norm/epilogue.h"

namespace kernelserve::reduction::norm {
namespace {

// State is Welford for layer_norm, and SquareSum for rms_norm. A residual is loaded together with
// x, which takes twice the registers.
template <typename Tile, typename State, bool kResidual = false>
__global__ void __launch_bounds__(kResidual ? kMaxThreads : Tile::kLaunchBound, 1)
    RowNormKernel(const Split split, const Params p) {
  gpu::PdlBegin();
  Tile row(split, p.x);
  if constexpr (kResidual) {
    row.AddRounded(Tile(split, p.residual), Tile::DTypeOf(p.x));
    if (p.sum.data != nullptr) row.Store(p.sum);
  }
  State state;
  if constexpr (std::is_same_v<State, Welford>) {
    state = row.Center();
  } else {
    state = {row.template Reduce<SumOfSquares>()};
  }
  const Standardizer standardizer = StandardizerOf(p, state);
  if (row.leader) standardizer.Save(p, row.row);
  row.Map([&](float deviation) { return deviation * standardizer.rstd; });
  row.Store(p.out, p.weight, p.bias);
}

// In place of the Reducer, for batch_norm in inference.
__global__ void __launch_bounds__(kThreads)
    RunningStatisticsKernel(const Epilogue<gpu::DeviceElements> epilogue) {
  const int64_t channel = gpu::GlobalThread();
  if (channel < epilogue.p.shape.results) epilogue.FromRunningStatistics(channel);
}

template <typename State>
auto RowKernelFor(const Norm& norm, Access access, DType dtype) {
  if (!norm.has_residual()) {
    return DispatchTile(access, dtype,
                        [&]<typename Tile>() { return &RowNormKernel<Tile, State>; });
  }
  if (access != Access::kVector || dtype == DType::kF32) {
    return &RowNormKernel<GenericTile, State, true>;
  }
  return gpu::Dispatch16Bit(dtype, [&]<typename T>() {
    return &RowNormKernel<RowTile<T, Access::kVector>, State, true>;
  });
}

template <typename State>
Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Norm norm(problem);
  const ReduceShape shape = norm.shape();
  const DType dtype = problem.input(kX).dtype;
  const Access access =
      norm.has_typed_affine() ? ChooseAccess(shape, dtype, dtype) : Access::kGeneric;
  const Split split = Reducer<State>::SplitOf(shape, device);
  Plan plan = {.estimated_seconds = SecondsOfPasses(3, split, dtype, device)};
  if (shape.fits_in_registers() && !norm.per_channel()) {
    const auto kernel = RowKernelFor<State>(norm, access, dtype);
    const gpu::Grid grid = gpu::WithPdl(RowGrid(split), gpu::SupportsPdl(device));
    plan.launch = [=](const LaunchArgs& args) {
      return gpu::Launch(kernel, grid, args.stream, split, norm.Bind(args));
    };
    return plan;
  }
  BufferLayout workspace = CoefficientArrays::Workspace(shape);
  std::optional<Reducer<State>> reducer;
  if (norm.kind() != Kind::kBatchInference) reducer.emplace(split, device, workspace);
  plan.workspace_bytes = workspace.bytes();
  plan.launch = [=](const LaunchArgs& args) -> Status {
    const Epilogue<gpu::DeviceElements> epilogue = {norm.Bind(args), {shape, args}};
    KS_RETURN_IF_ERROR(reducer ? reducer->Run(args, epilogue.p.x, access, epilogue)
                               : gpu::Launch(RunningStatisticsKernel, GroupGrid(shape.results),
                                             args.stream, epilogue));
    return LaunchApply<Affine>(epilogue.p, access, epilogue.arrays, args.stream);
  };
  return norm.AddResidualFirst(std::move(plan), problem, device);
}

const bool kRegistered = RegisterPortable("layer_norm", PlanPortable<Welford>) &&
                         RegisterPortable("batch_norm", PlanPortable<Welford>) &&
                         RegisterPortable("rms_norm", PlanPortable<SquareSum>);

}  // namespace
}  // namespace kernelserve::reduction::norm
