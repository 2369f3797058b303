// trimul.sm90_split: precision=exact by split products on Hopper's tensor cores. It takes the steps
// of trimul.sm80_split: layers.cuh has the projections and the finish, and contract.cuh the product
// between them.
#include <type_traits>

#include "kernels/ops/trimul/f32/sm90/contract.cuh"
#include "kernels/ops/trimul/f32/sm90/layers.cuh"

namespace kernelserve::trimul::f32::hopper {
namespace {

__global__ void __launch_bounds__(kBlockThreads, 1)
    ExactProject(const __grid_constant__ Tensors t, const __grid_constant__ ProjectStep step) {
  Project(t, step, sm90::DynamicShared<LayerStorage>());
}

__global__ void __launch_bounds__(kBlockThreads, 1)
    ExactContract(const __grid_constant__ Contraction step) {
  Contract(step, sm90::DynamicShared<ContractStorage>());
}

__global__ void __launch_bounds__(kBlockThreads, 1)
    ExactFinish(const __grid_constant__ Tensors t, const __grid_constant__ FinishStep step) {
  Finish(t, step, sm90::DynamicShared<LayerStorage>());
}

class HopperLauncher {
 public:
  using Fuses = std::true_type;

  HopperLauncher(const Tensors& tensors, Stream* stream, int processors)
      : tensors_(tensors), stream_(stream), processors_(processors) {}

  Status Launch(const ProjectStep& step) const {
    return gpu::Launch(ExactProject, GridOf(step), stream_, tensors_, step);
  }
  Status Launch(const FinishStep& step) const {
    return gpu::Launch(ExactFinish, GridOf(step), stream_, tensors_, step);
  }
  Status Launch(const GemmStep& step) const {
    const auto down = static_cast<uint32_t>(CeilDiv(step.m, kSide));
    const auto across = static_cast<uint32_t>(CeilDiv(step.n, kSide));
    const Contraction dense = {.a = static_cast<const float*>(step.a.array.data),
                               .b = static_cast<const float*>(step.b.array.data),
                               .out = static_cast<float*>(step.out),
                               .m = static_cast<int>(step.m),
                               .n = static_cast<int>(step.n),
                               .k = static_cast<int>(step.k),
                               .down = down,
                               .across = across,
                               .tiles = static_cast<uint32_t>(step.batches) * down * across};
    return gpu::Launch(ExactContract, GridOf(dense.tiles, sizeof(ContractStorage)), stream_, dense);
  }

 private:
  gpu::Grid GridOf(int64_t tiles, int shared_bytes) const {
    return {std::min<int64_t>(tiles, processors_), kBlockThreads, shared_bytes};
  }
  gpu::Grid GridOf(const FusedStep& step) const {
    return GridOf(CeilDiv(step.window.size(), kSide), sizeof(LayerStorage));
  }

  const Tensors& tensors_;
  Stream* stream_;
  int processors_;
};

Result<Plan> PlanOnHopper(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  constexpr int64_t kMostPairs = int64_t{1} << 30;
  constexpr double kStepSeconds = 1e-5;
  KS_RETURN_IF_ERROR(DeclineAllButExactF32(problem));
  const Params p = ParamsOf(problem);
  const auto fits = [](int64_t width) { return width > 0 && width <= kSide && width % 8 == 0; };
  if (!fits(p.d) || !fits(p.h))
    return Decline("it needs D and H that are multiples of 8 up to 128");
  const int64_t side = RoundUp(p.n, kSide);
  const int64_t pairs = p.batch * p.n * p.n;
  if (pairs > kMostPairs || p.batch * p.h * side > kMostPairs) {
    return Decline("it takes at most 2^30 pairs, and as many lines of projections");
  }
  // A chunk is what one wave of blocks takes.
  KS_ASSIGN_OR_RETURN(const Pipeline pipeline,
                      Pipeline::Make(problem, options.workspace_limit, kSide * device.processors));
  // Six layers of kSide x kSide, and the product, as they are padded.
  const double flops = 12.0 * kSide * kSide * static_cast<double>(pairs) +
                       2.0 * static_cast<double>(p.batch * p.h * side * side) *
                           static_cast<double>(RoundUp(p.n, kStageDepth));
  const double repeats = pipeline.cost().flops / problem.cost.flops;
  return Plan{
      .workspace_bytes = pipeline.workspace_bytes(),
      .estimated_seconds = EstimateSeconds({flops * repeats, pipeline.cost().bytes}, device, 1) +
                           kStepSeconds * pipeline.step_count(),
      .launch = LaunchWith<HopperLauncher>(problem, pipeline, device.processors)};
}

const bool kHopperRegistered = RegisterKernel({
    .op = "trimul",
    .name = "trimul.sm90_split",
    .doc = "precision=exact for D and H up to 128, with f32 as three bf16 terms.",
    .backend = gpu::kBackend,
    .arch = sm90::kArch,
    .priority = kTunedPriority,
    .plan = PlanOnHopper,
});

}  // namespace
}  // namespace kernelserve::trimul::f32::hopper
