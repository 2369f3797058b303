#include "kernels/lib/attention/tile_loop/tasks.h"

#include <algorithm>

#include "kernels/lib/attention/tile_loop/mask_tasks.h"

namespace kernelserve::attention::tile_loop {

std::vector<Pass> PassesOf(const VariantParams& p) {
  std::vector<Pass> passes =
      p.backward ? std::vector{Pass::kQueryGradient, Pass::kKeyGradient, Pass::kValueGradient}
                 : std::vector{Pass::kOut};
  if (p.softmax_heads > 0) passes.insert(passes.begin(), Pass::kStatistics);
  return passes;
}

void* ResultOf(Pass pass, const Results& results) {
  switch (pass) {
    case Pass::kOut:
      return results.out;
    case Pass::kQueryGradient:
      return results.dq;
    case Pass::kKeyGradient:
      return results.dk;
    case Pass::kValueGradient:
      return results.dv;
    default:
      return nullptr;
  }
}

MaskTasks::MaskTasks(const Variant& variant, int tokens) : tile_tokens(tokens) {
  if (!variant.params.mask_gradient) return;
  const TensorSpec& mask = variant.as_attention().input(kMask);
  const auto size = [&](int axis) { return mask.rank() < -axis ? 1 : mask.dim(axis); };
  batch = size(-4);
  heads = size(-3);
  queries = size(-2);
  keys = size(-1);
}

Cost WorstCaseCost(const Variant& variant, int channels, int processors) {
  // A tile of keys costs something even when no query reads it, and with kv_index it looks
  // through the whole batch for those that do.
  constexpr double kKeyFlops = 4096;
  constexpr double kSearchFlops = 1 << 14;
  const VariantParams& p = variant.params;
  const Params& base = p.base;
  const Cost forward = attention::WorstCaseCost(variant.as_attention());
  const std::vector<Pass> passes = PassesOf(p);
  Cost cost = {.bytes = forward.bytes * static_cast<double>(passes.size())};
  for (const Pass pass : passes) {
    const Tasks tasks(p, pass, 64, channels);
    double flops = forward.flops * (NeedsDp(p, pass) ? 1.5 : 1);
    if (OwnsKeys(pass)) {
      const double search = base.kv_index.present ? static_cast<double>(base.batch) : 0;
      flops += static_cast<double>(tasks.tiles) * static_cast<double>(base.kv_heads) *
               (64 * kKeyFlops + search * kSearchFlops);
    }
    cost.flops += flops * tasks.parts;
  }
  if (const MaskTasks mask(variant, 64); mask.Count() > 0) {
    // A small mask has few tasks, which leave processors idle, and each looks at every sequence.
    const auto count = static_cast<double>(mask.Count());
    const double search = mask.batch == 1 ? static_cast<double>(base.batch) : 1;
    cost.flops += (1.5 * forward.flops + count * (64 * kKeyFlops + search * kSearchFlops)) *
                  std::max(processors / count, 1.0);
    cost.bytes += forward.bytes;
  }
  return cost;
}

}  // namespace kernelserve::attention::tile_loop
