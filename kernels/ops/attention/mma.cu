// attention on the matrix units of every GPU that has them.
#include "kernels/lib/mma/planning.cuh"
#include "kernels/ops/attention/mma_block.cuh"
#include "kernels/ops/attention/op.h"

namespace kernelserve::attention {
namespace {

template <typename T, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads) AttendMmaKernel(const Params p, int tiles) {
  using Block = MmaBlock<T, Shape>;
  const auto task = static_cast<int>(blockIdx.x);
  // Backwards, as the last tile of a causal sequence takes longest.
  Block(p, *gpu::DynamicShared<typename Block::SharedStorage>())
      .Run(QueryTiling{Shape::kRows, p.group}.Locate(p, tiles - 1 - task % tiles), task / tiles);
}

template <typename Shape>
double EstimateMmaTime(const Problem& problem, const Params& p, const DeviceInfo& device,
                       int64_t blocks) {
  // A tile costs the same however few rows and channels it has, and few blocks leave processors
  // idle.
  const int64_t rows = CeilDiv(p.total_queries(), std::max<int64_t>(p.batch, 1)) * p.group;
  const double filled = static_cast<double>(Clamp(rows, 1, Shape::kRows)) / Shape::kRows *
                        (p.head_dim + p.value_dim) / (2 * Shape::kWidth);
  const double busy = static_cast<double>(Clamp(blocks, 1, device.processors)) / device.processors;
  return EstimateSeconds(WorstCaseCost(problem), device,
                         mma::kShareOfF32Peak * filled * busy / (AdjustsScores(p) ? 8 : 1));
}

template <typename Shape>
Result<Plan> PlanWidth(const Problem& problem, const Params& p, const DeviceInfo& device) {
  const int64_t tiles = QueryTiling{Shape::kRows, p.group}.Count(p);
  if (tiles > mma::kMaxTiles / std::max<int64_t>(p.kv_heads, 1)) {
    return Decline("it takes at most 2^22 tiles of queries");
  }
  return gpu::Dispatch16Bit(p.dtype, [&]<typename T>() {
    const gpu::Grid grid = {tiles * p.kv_heads, Shape::kThreads,
                            sizeof(typename MmaBlock<T, Shape>::SharedStorage)};
    const auto kernel = AttendMmaKernel<T, Shape>;
    return Plan{.config = StrCat(Shape::kRows, "x", Shape::kKeys, "x", Shape::kWidth),
                .estimated_seconds = EstimateMmaTime<Shape>(problem, p, device, grid.blocks),
                .launch = [=](const LaunchArgs& args) {
                  const Params bound = Bind(p, args);
                  KS_RETURN_IF_ERROR(LaunchCheckAndPad(bound, ForwardResults(bound), args.stream));
                  return gpu::Launch(kernel, grid, args.stream, bound, static_cast<int>(tiles));
                }};
  });
}

template <typename Isa>
Result<Plan> PlanMma(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(DeclineOptions(problem));
  KS_RETURN_IF_ERROR(mma::DeclineHeads(p.dtype, p.head_dim, p.value_dim));
  if (p.max_keys > mma::kMaxDepth) return Decline("it takes at most 2^30 keys in a sequence");
  const int width = std::max(p.head_dim, p.value_dim);
  if (width <= 64) return PlanWidth<MmaShape<Isa, 64>>(problem, p, device);
  if (width <= 128) return PlanWidth<MmaShape<Isa, 128>>(problem, p, device);
  return PlanWidth<MmaShape<Isa, 256>>(problem, p, device);
}

const bool kMmaRegistered = mma::Register(
    {.op = "attention",
     .doc = "Online softmax for f16 and bf16 heads up to 256; dense, packed or paged."},
    []<typename Isa>(Isa /*isa*/) { return &PlanMma<Isa>; });

}  // namespace
}  // namespace kernelserve::attention
