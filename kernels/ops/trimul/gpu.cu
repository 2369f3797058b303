#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/simt/tile_choice.cuh"
#include "kernels/ops/trimul/pipeline.h"
#include "kernels/ops/trimul/steps.cuh"

namespace kernelserve::trimul {
namespace {

template <typename Step>
__global__ void StepKernel(const Step step) {
  RunBlock(step, blockIdx.x);
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerProcessor)
    GemmKernel(const GemmStep step, int64_t first_tile) {
  RunBlock<Tile>(step, first_tile + blockIdx.x);
}

class StepLauncher {
 public:
  StepLauncher(Stream* stream, const DeviceInfo& device, const std::string& config)
      : stream_(stream), device_(device), config_(config) {}

  template <typename Step>
  Status Launch(const Step& step) {
    return gpu::Launch(StepKernel<Step>, {BlocksOf(step), kStepThreads}, stream_, step);
  }

  Status Launch(const GemmStep& step) {
    using gpu::LargeTile;
    using gpu::SmallTile;
    const bool large = config_.empty() ? Seconds<LargeTile>(step) <= Seconds<SmallTile>(step)
                                       : config_ == gpu::TileName<LargeTile>();
    return large ? Multiply<LargeTile>(step) : Multiply<SmallTile>(step);
  }

 private:
  template <typename Tile>
  double Seconds(const GemmStep& step) const {
    return gpu::TileSeconds<Tile>(BlocksOf<Tile>(step), step.k, device_.processors, device_);
  }

  template <typename Tile>
  Status Multiply(const GemmStep& step) {
    const int64_t tiles = BlocksOf<Tile>(step);
    for (int64_t first = 0; first < tiles; first += gpu::BlocksFor(tiles)) {
      KS_RETURN_IF_ERROR(gpu::Launch(
          GemmKernel<Tile>, {gpu::BlocksFor(tiles - first), Tile::kThreads}, stream_, step, first));
    }
    return {};
  }

  Stream* stream_;
  const DeviceInfo& device_;
  const std::string& config_;
};

// The work on tiles that narrow widths and short sides leave partly empty.
double PaddedFlops(const Params& p) {
  const auto padded = [](int64_t size) { return static_cast<double>(RoundUp(size, 64)); };
  const auto batch = static_cast<double>(p.batch);
  return 12 * batch * static_cast<double>(p.n * p.n) * padded(p.d) * padded(p.h) +
         2 * batch * static_cast<double>(p.h) * padded(p.n) * padded(p.n) * padded(p.n);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  constexpr double kStepSeconds = 2e-5;
  KS_ASSIGN_OR_RETURN(const Pipeline pipeline,
                      Pipeline::Make(problem, options.workspace_limit, ChunkFor(device)));
  const Params p = ParamsOf(problem);
  Cost cost = pipeline.cost();
  cost.flops = std::max(cost.flops, PaddedFlops(p));
  // With few pairs, a step takes as long as one block needs to get through a whole width.
  const double step_seconds =
      kStepSeconds + 4 * gpu::TileSeconds<gpu::SmallTile>(1, std::max(p.d, p.h), 1, device);
  return Plan{
      .config = options.config,
      .workspace_bytes = pipeline.workspace_bytes(),
      .estimated_seconds =
          EstimateSeconds(cost, device, 0.2) + step_seconds * pipeline.step_count(),
      .launch =
          [pipeline, device, config = options.config](const LaunchArgs& args) {
            LaunchedSteps<StepLauncher> steps(args.stream, device, config);
            pipeline.Run(args, steps);
            return steps.status();
          },
  };
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "trimul", "Tiled f32 arithmetic throughout, for any GPU and any widths.", PlanPortable,
    gpu::TileNames());

}  // namespace
}  // namespace kernelserve::trimul
