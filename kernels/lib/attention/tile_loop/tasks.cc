#include "kernels/lib/attention/tile_loop/tasks.h"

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

Cost WorstCaseCost(const Variant& variant, int channels) {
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
  return cost;
}

}  // namespace kernelserve::attention::tile_loop
