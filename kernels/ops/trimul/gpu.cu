#include "kernels/backends/gpu/launch.cuh"
#include "kernels/core/registry.h"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/simt/tile_choice.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"
#include "kernels/ops/trimul/pipeline.h"

namespace kernelserve::trimul {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 32;  // The threads that share a pair.

__device__ float Load(const Array& array, int64_t index) {
  return gpu::LoadFloat(array.data, array.dtype, index);
}

__device__ float LoadOr(const Array& array, int64_t index, float if_absent) {
  return array.data != nullptr ? Load(array, index) : if_absent;
}

__device__ float InverseDeviation(const Norm& norm, float squares) {
  return 1 / sqrtf(squares / static_cast<float>(norm.width) + norm.eps);
}

__device__ float Affine(const Norm& norm, int64_t i, float value) {
  return value * Load(norm.weight, i) + LoadOr(norm.bias, i, 0);
}

__global__ void GatherKernel(const GatherStep step) {
  const int64_t item = gpu::GlobalThread() / kLanes;
  const int lane = threadIdx.x % kLanes;
  const int64_t d = step.norm.width;
  const int64_t end = item < step.count ? d : 0;  // Idle threads still take part in the sums.
  const int64_t pair = step.window.Pair(step.first + item);
  float sum = 0;
  for (int64_t i = lane; i < end; i += kLanes) sum += Load(step.x, pair * d + i);
  const float mean = gpu::LaneSum<kLanes>(sum) / static_cast<float>(d);
  const auto centred = [&](int64_t i) { return Load(step.x, pair * d + i) - mean; };
  float squares = 0;
  for (int64_t i = lane; i < end; i += kLanes) squares += centred(i) * centred(i);
  const float scale = InverseDeviation(step.norm, gpu::LaneSum<kLanes>(squares));
  for (int64_t i = lane; i < end; i += kLanes) {
    step.z[item * d + i] = Affine(step.norm, i, centred(i) * scale);
  }
  if (item < step.count && lane == 0) {
    step.pairs[item] = pair;
    step.masks[item] = LoadOr(step.mask, pair, 1);
  }
}

// A thread for each column, so that neighbours read neighbouring values.
__global__ void NormalizeKernel(const NormalizeStep step) {
  const int64_t column = gpu::GlobalThread();
  if (column >= step.count) return;
  const int64_t h = step.norm.width;
  const auto at = [&](int64_t c) -> float& { return step.sums[c * step.stride + column]; };
  float sum = 0;
  for (int64_t c = 0; c < h; ++c) sum += at(c);
  const float mean = sum / static_cast<float>(h);
  float squares = 0;
  for (int64_t c = 0; c < h; ++c) squares += (at(c) - mean) * (at(c) - mean);
  const float scale = InverseDeviation(step.norm, squares);
  for (int64_t c = 0; c < h; ++c) {
    const float gate = step.gate != nullptr ? step.gate[c * step.count + column] : 1;
    at(c) = Affine(step.norm, c, (at(c) - mean) * scale) * gate;
  }
}

__device__ void FinishQuad(const ProductStep& step, int64_t batch, int64_t row, int64_t column,
                           gpu::Quad quad) {
  const int64_t left = step.n - column;
  if (row >= step.m || left <= 0) return;
  const int64_t index = step.RowStart(batch, row) + column;
  const float row_bias = LoadOr(step.row_bias, row, 0);
#pragma unroll
  for (int v = 0; v < 4; ++v) {
    if (v >= left) continue;
    float value = quad.values[v] + row_bias + LoadOr(step.column_bias, column + v, 0);
    if (step.sigmoid) value = __frcp_rn(1 + expf(-value));
    if (step.gate != nullptr) value *= step.gate[row * step.n + column + v];
    if (step.column_scale != nullptr) value *= step.column_scale[column + v];
    quad.values[v] = value + LoadOr(step.residual, index + v, 0);
  }
  gpu::StoreQuad(step.out, step.out_dtype, index, left, quad);
}

// One tile's place in the output, and where its factors start.
struct TilePlace {
  int64_t batch;
  int64_t row;
  int64_t column;
  int64_t a_first;
  int64_t b_first;
};

template <typename Tile>
__device__ TilePlace PlaceOf(const ProductStep& step, int64_t tile) {
  const int64_t across = CeilDiv(step.n, Tile::kColumns);
  const int64_t down = CeilDiv(step.m, Tile::kRows);
  const int64_t batch = tile / across / down;
  const int64_t row = tile / across % down * Tile::kRows;
  const int64_t column = tile % across * Tile::kColumns;
  return {batch, row, column, step.a.Start(batch, row), step.b.Start(batch, column)};
}

__device__ gpu::DenseLoader LoaderOf(const Operand& operand, int64_t first, int64_t lines,
                                     int64_t k) {
  return {operand.array.data, operand.array.dtype, first, operand.line, operand.depth, lines, k};
}

// A block for each tile, from `first_tile` on.
template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerProcessor)
    ProductKernel(const ProductStep step, int64_t first_tile) {
  __shared__ gpu::TileStorage<Tile> storage;
  __shared__ TilePlace place;  // The sums leave no registers for it.
  if (threadIdx.x == 0) place = PlaceOf<Tile>(step, first_tile + blockIdx.x);
  __syncthreads();
  gpu::MultiplyTile(storage, LoaderOf(step.a, place.a_first, step.m - place.row, step.k),
                    LoaderOf(step.b, place.b_first, step.n - place.column, step.k), step.k,
                    [&](int i, int j, gpu::Quad quad) {
                      FinishQuad(step, place.batch, place.row + i, place.column + j, quad);
                    });
}

class GpuSteps final : public Steps {
 public:
  GpuSteps(Stream* stream, const DeviceInfo& device, const std::string& config)
      : stream_(stream), device_(device), config_(config) {}

  Status Run(const GatherStep& step) override {
    return gpu::Launch(GatherKernel, {CeilDiv(step.count * kLanes, kThreads), kThreads}, stream_,
                       step);
  }

  Status Run(const ProductStep& step) override {
    using gpu::LargeTile;
    using gpu::SmallTile;
    const bool large = config_.empty() ? Seconds<LargeTile>(step) <= Seconds<SmallTile>(step)
                                       : config_ == gpu::TileName<LargeTile>();
    return large ? Multiply<LargeTile>(step) : Multiply<SmallTile>(step);
  }

  Status Run(const NormalizeStep& step) override {
    return gpu::Launch(NormalizeKernel, {CeilDiv(step.count, kThreads), kThreads}, stream_, step);
  }

 private:
  template <typename Tile>
  static int64_t Tiles(const ProductStep& step) {
    return step.batches * CeilDiv(step.m, Tile::kRows) * CeilDiv(step.n, Tile::kColumns);
  }

  template <typename Tile>
  double Seconds(const ProductStep& step) const {
    return gpu::TileSeconds<Tile>(Tiles<Tile>(step), step.k, device_.processors, device_);
  }

  template <typename Tile>
  Status Multiply(const ProductStep& step) {
    const int64_t tiles = Tiles<Tile>(step);
    for (int64_t first = 0; first < tiles; first += gpu::BlocksFor(tiles)) {
      KS_RETURN_IF_ERROR(gpu::Launch(ProductKernel<Tile>,
                                     {gpu::BlocksFor(tiles - first), Tile::kThreads}, stream_, step,
                                     first));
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
  // Several full waves of the projections' tiles.
  const int64_t chunk = int64_t{8} * gpu::LargeTile::kColumns * device.processors;
  KS_ASSIGN_OR_RETURN(const Pipeline pipeline,
                      Pipeline::Make(problem, options.workspace_limit, chunk));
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
            GpuSteps steps(args.stream, device, config);
            return pipeline.Run(args, steps);
          },
  };
}

const bool kRegistered = RegisterKernel({
    .op = "trimul",
    .name = "trimul.portable",
    .doc = "Tiled f32 arithmetic throughout, for any GPU and any widths.",
    .backend = gpu::kBackend,
    .configs = gpu::TileNames(),
    .plan = PlanPortable,
});

}  // namespace
}  // namespace kernelserve::trimul
