// The options of HSTU and GDPA, as the Hopper kernels take them.
#pragma once

#include <algorithm>

#include "kernels/lib/attention/variant.h"
#include "kernels/lib/sm90/attention/token_map.h"

namespace kernelserve::attention::fmha {

// An activation that takes the place of the softmax.
struct Pointwise {
  bool gelu;  // Or else silu.
  float gain;
  bool hstu_mask;  // It says which keys are seen, in place of the windows.
  int context;
  int max_attn_len;
};

inline Pointwise PointwiseOf(const VariantParams& p) {
  return {.gelu = p.activation == Activation::kGeluTanh,
          .gain = p.gain,
          .hstu_mask = p.hstu_mask,
          .context = static_cast<int>(std::min(p.contextual_len, kMaxCount)),
          .max_attn_len = static_cast<int>(std::min(p.max_attn_len, kMaxCount))};
}

}  // namespace kernelserve::attention::fmha
