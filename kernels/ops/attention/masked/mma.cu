// attention.sm80_masked: attention on the tensor cores with a mask, a bias or heads of 32.
#ifndef __HIP__

#include "kernels/ops/attention/masked/block.cuh"
#include "kernels/ops/attention/op.h"

namespace kernelserve::attention::masked {
namespace {

template <typename T, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    MaskedMmaKernel(const Params p, const Adjustments adjustments, int tiles) {
  using Block = MaskedBlock<T, Shape>;
  Block(p, adjustments, *gpu::DynamicShared<typename Block::SharedStorage>())
      .Run(OwnTile(p, Shape::kRows, tiles), OwnKvHead(tiles));
}

template <int kWidth>
Result<Plan> PlanMaskedWidth(const Problem& problem, const Params& p, const DeviceInfo& device) {
  using Shape = MaskedShape<kWidth>;
  KS_ASSIGN_OR_RETURN(const int tiles, CountRowTiles(p, Shape::kRows));
  const Bias bias = BiasOf(problem, p);
  // At worst no step is skipped, and reading a mask and a bias takes as long as the rest.
  const double share =
      mma::kShareOfF32Peak / 2 * UsefulShare(p, Shape::kRows, kWidth, tiles * p.kv_heads, device);
  return gpu::Dispatch16Bit(p.dtype, [&]<typename T>() {
    const gpu::Grid grid = {tiles * p.kv_heads, Shape::kThreads,
                            sizeof(typename MaskedBlock<T, Shape>::SharedStorage)};
    const auto kernel = MaskedMmaKernel<T, Shape>;
    return Plan{
        .config = StrCat(Shape::kRows, "x", Shape::kKeys, "x", kWidth),
        .workspace_bytes = MaskBlocks(p).bytes(),
        .estimated_seconds = EstimateSeconds(WorstCaseCost(problem), device, share),
        .launch =
            [=](const LaunchArgs& args) {
              const Params bound = Bind(p, args);
              Adjustments adjustments = {Bind(bias, args), MaskBlocks(p)};
              KS_RETURN_IF_ERROR(LaunchCheckAndPad(bound, ForwardResults(bound), args.stream));
              KS_RETURN_IF_ERROR(adjustments.blocks.Classify(bound, args.workspace, args.stream));
              return gpu::Launch(kernel, grid, args.stream, bound, adjustments, tiles);
            },
        .follows_strides = ViewsAreWholeRows(problem)};
  });
}

Result<Plan> PlanMasked(const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(DeclineOptionsButBias(problem));
  KS_RETURN_IF_ERROR(mma::DeclineHeads(p.dtype, p.head_dim, p.value_dim));
  if (p.paged()) return Decline("it takes no paged cache");
  Params unmasked = p;
  unmasked.mask = {};
  if (AdjustsScores(unmasked)) return Decline("it needs a positive scale, and no softcap");
  const int width = std::max(p.head_dim, p.value_dim);
  if (width > 128) return Decline("it takes heads up to 128");
  if (width <= 32) return PlanMaskedWidth<32>(problem, p, device);
  if (!p.mask.present && !problem.has_input(kBias)) {
    return Decline("it is for a mask, a bias or heads up to 32");
  }
  return width <= 64 ? PlanMaskedWidth<64>(problem, p, device)
                     : PlanMaskedWidth<128>(problem, p, device);
}

const bool kMaskedRegistered = mma::RegisterFor<Sm80>(
    {.op = "attention",
     .name = "_masked",
     .doc = "Online softmax for f16 and bf16 that adds a bias, and skips what a mask hides."},
    PlanMasked, mma::kPriority + 1);  // Before attention.sm80, which takes most of these too.

}  // namespace
}  // namespace kernelserve::attention::masked

#endif
