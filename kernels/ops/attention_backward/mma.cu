// The backward passes of attention, gdpa and HSTU's cross-attention, on the matrix units of every
// GPU that has them. One launch sums dq, and a second dk and dv, so nothing needs an atomic. The
// price is seven products in place of five.
#include <algorithm>

#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/lib/mma/planning.cuh"
#include "kernels/ops/attention_backward/mma_block.cuh"

namespace kernelserve::attention_backward {
namespace {

using attention::Params;
using attention::Variant;

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads) BackwardMmaKernel(const MmaArgs args) {
  Block(args, *gpu::DynamicShared<typename Block::SharedStorage>()).Run();
}

struct MmaPass {
  void (*kernel)(MmaArgs);
  gpu::Grid grid;
  double seconds;
};

template <typename Isa, int kWidth, bool kOwnsKeys>
Result<MmaPass> PlanPass(const Variant& variant, const DeviceInfo& device) {
  const Params& p = variant.params.base;
  return gpu::Dispatch16Bit(p.dtype, [&]<typename T>() -> Result<MmaPass> {
    using Block = MmaBlock<Isa, T, kWidth, kOwnsKeys>;
    const int64_t tiles = Block::Task::Tiles(p);
    const int64_t heads = Block::Task::Heads(p);
    if (tiles > mma::kMaxTiles / std::max<int64_t>(heads, 1)) {
      return Decline("it takes at most 2^22 tiles of queries and of keys");
    }
    // A step costs the same however few tokens and channels it has, and few blocks leave processors
    // idle.
    const auto share = [](int64_t used, int64_t all) {
      return static_cast<double>(attention::Clamp(used, 1, all)) / static_cast<double>(all);
    };
    const double useful =
        share(CeilDiv(p.total_queries(), std::max<int64_t>(p.batch, 1)), Block::kQueries) *
        share(p.max_keys, Block::kKeys) * share(p.head_dim + p.value_dim, 2 * kWidth) *
        share(tiles * heads, device.processors);
    // With kv_index, one thread of each block looks through the whole batch.
    constexpr double kSearchSeconds = 1e-7;
    const int64_t searched = kOwnsKeys && p.kv_index.present ? p.batch : 0;
    const Cost forward = attention::WorstCaseCost(variant.as_attention());
    return MmaPass{BackwardMmaKernel<Block>,
                   {tiles * heads, Block::kThreads, sizeof(typename Block::SharedStorage)},
                   EstimateSeconds({2 * forward.flops, 2 * forward.bytes}, device,
                                   mma::kShareOfF32Peak * useful / (p.mask.present ? 2 : 1)) +
                       kSearchSeconds * static_cast<double>(searched) *
                           static_cast<double>(CeilDiv(tiles * heads, device.processors))};
  });
}

template <typename Isa, int kWidth>
Result<Plan> PlanPasses(const Variant& variant, const DeviceInfo& device) {
  KS_ASSIGN_OR_RETURN(const MmaPass queries, (PlanPass<Isa, kWidth, false>(variant, device)));
  KS_ASSIGN_OR_RETURN(const MmaPass keys, (PlanPass<Isa, kWidth, true>(variant, device)));
  const attention::MaskBlocks mask_blocks(variant.params.base);
  BufferLayout workspace;
  const int64_t rows = attention::tile_loop::CountStatistics(variant.params);
  const int64_t statistics_at = workspace.Add(rows * sizeof(attention::RowStatistics));
  const int64_t softmax_at = workspace.Add(rows * sizeof(Softmax));
  const int64_t mask_blocks_at = workspace.Add(mask_blocks.bytes());
  const auto launch = [=](const LaunchArgs& call) {
    MmaArgs args = {variant.Bind(call), mask_blocks, variant.ResultsOf(call),
                    call.workspace_at<Softmax>(softmax_at)};
    args.p.statistics = call.workspace_at<attention::RowStatistics>(statistics_at);
    const Params& p = args.p.base;
    KS_RETURN_IF_ERROR(LaunchCheckAndPad(p, args.results, call.stream));
    KS_RETURN_IF_ERROR(LaunchTargetCheck(args.p, call.stream));
    KS_RETURN_IF_ERROR(
        args.mask_blocks.Classify(p, call.workspace_at<void>(mask_blocks_at), call.stream));
    KS_RETURN_IF_ERROR(attention::tile_loop::LaunchGivenStatistics(args.p, call.stream));
    KS_RETURN_IF_ERROR(gpu::Launch(queries.kernel, queries.grid, call.stream, args));
    return gpu::Launch(keys.kernel, keys.grid, call.stream, args);
  };
  return Plan{.workspace_bytes = workspace.bytes(),
              .estimated_seconds = queries.seconds + keys.seconds,
              .launch = launch};
}

template <typename Isa>
Result<Plan> PlanVariant(const Variant& variant, const DeviceInfo& device,
                         const PlanOptions& /*options*/) {
  const Params& p = variant.params.base;
  if (variant.params.mask_gradient) return Decline("it does not give d_mask");
  if (variant.params.softmax_heads > 0 && !variant.has_given_out()) {
    return Decline("it takes a softmax only with the forward pass's out and lse");
  }
  KS_RETURN_IF_ERROR(mma::DeclineHeads(p.dtype, p.head_dim, p.value_dim));
  if (std::max(p.q_tokens, p.kv_tokens) > kMaxTokens) {
    return Decline("it takes at most 2^29 tokens along an axis");
  }
  const int width = std::max(p.head_dim, p.value_dim);
  if (width <= 64) return PlanPasses<Isa, 64>(variant, device);
  if (width <= 128) return PlanPasses<Isa, 128>(variant, device);
  return PlanPasses<Isa, 256>(variant, device);
}

template <typename Isa>
Result<Plan> PlanBackward(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  const auto op =
      std::ranges::find(attention::Variants(), problem.op->name, &attention::VariantOp::name);
  return op->On(PlanVariant<Isa>)(problem, device, options);
}

bool RegisterBackwardMma(const char* op) {
  return mma::Register(
      {.op = op,
       .doc = "Two passes that skip what a mask hides, for f16 and bf16 heads up to 256."},
      []<typename Isa>(Isa /*isa*/) { return &PlanBackward<Isa>; });
}

const bool kMmaRegistered = RegisterBackwardMma("attention_backward") &&
                            RegisterBackwardMma("gdpa_backward") &&
                            RegisterBackwardMma("hstu_cross_attn_backward");

}  // namespace
}  // namespace kernelserve::attention_backward
