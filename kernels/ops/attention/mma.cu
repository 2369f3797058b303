// attention on the matrix units of every GPU that has them.
#include "kernels/lib/mma/planning.cuh"
#include "kernels/ops/attention/mma_block.cuh"
#include "kernels/ops/attention/op.h"

namespace kernelserve::attention {
namespace {

template <typename T, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads) AttendMmaKernel(const Params p, int tiles) {
  using Block = MmaBlock<T, Shape>;
  Block(p, *gpu::DynamicShared<typename Block::SharedStorage>())
      .Run(OwnTile(p, Shape::kRows, tiles), OwnKvHead(tiles));
}

template <typename Shape>
Result<Plan> PlanWidth(const Problem& problem, const Params& p, const DeviceInfo& device) {
  KS_ASSIGN_OR_RETURN(const int tiles, CountRowTiles(p, Shape::kRows));
  return gpu::Dispatch16Bit(p.dtype, [&]<typename T>() {
    const gpu::Grid grid = {tiles * p.kv_heads, Shape::kThreads,
                            sizeof(typename MmaBlock<T, Shape>::SharedStorage)};
    const auto kernel = AttendMmaKernel<T, Shape>;
    return Plan{
        .config = StrCat(Shape::kRows, "x", Shape::kKeys, "x", Shape::kWidth),
        .estimated_seconds = EstimateMmaTime<Shape>(problem, p, device, grid.blocks),
        .launch =
            [=](const LaunchArgs& args) {
              const Params bound = Bind(p, args);
              KS_RETURN_IF_ERROR(LaunchCheckAndPad(bound, ForwardResults(bound), args.stream));
              return gpu::Launch(kernel, grid, args.stream, bound, tiles);
            },
        .follows_strides = ViewsAreWholeRows(problem)};
  });
}

template <typename Isa>
Result<Plan> PlanMma(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(DeclineOptions(problem));
  KS_RETURN_IF_ERROR(mma::DeclineHeads(p.dtype, p.head_dim, p.value_dim));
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
