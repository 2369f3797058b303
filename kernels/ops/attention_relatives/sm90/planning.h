// What the plans of the forward and the backward Hopper kernels share.
#pragma once

#include <algorithm>
#include <optional>

#include "kernels/ops/attention/sm90/prefill_launcher.h"
#include "kernels/ops/attention_relatives/op.h"

namespace kernelserve::relatives {

namespace prefill = attention::prefill;

inline prefill::Pointwise PointwiseOf(const Params& p) {
  return {.gelu = p.activation == Activation::kGeluTanh,
          .gain = p.gain,
          .hstu_rule = p.hstu_rule,
          .context = static_cast<int>(std::min(p.contextual_len, prefill::kMaxCount)),
          .reach = static_cast<int>(std::min(p.max_attn_len, prefill::kMaxCount))};
}

// attention's own kernel, on the heads that take a softmax.
inline Result<prefill::Launcher> PlanSoftmaxHeads(const Problem& as_attention, const Params& p,
                                                  const DeviceInfo& device) {
  const auto variants =
      p.base.dtype == DType::kF16 ? prefill::HalfVariants() : prefill::BFloat16Variants();
  return prefill::Launcher::Make(as_attention, p.base, {0, p.softmax_heads}, variants, device, "");
}

}  // namespace kernelserve::relatives
