// An attention sublayer as pair_bias, two gemms and triangle_attention_core.
#pragma once

#include "kernels/lib/pairformer/schema.h"
#include "kernels/lib/pairformer/steps.h"

namespace kernelserve::pairformer {

// x is [batch,rows,tokens,C], and the tokens of a row attend to each other.
struct GatedAttention {
  int64_t batch = 0;
  int64_t rows = 0;
  int64_t tokens = 0;
  bool transposed = false;  // x, the mask and the result are [batch,tokens,rows,...].
  bool transposed_bias = false;
  bool unmask_empty = false;  // A row without a visible key sees them all.
  // The inputs that AttentionInput does not fix. The norm's bias follows its weight.
  int z = kX;
  int pair_norm_weight = kNormWeight;
  int q_bias = -1;
};

Result<Plan> PlanGatedAttention(const GatedAttention& layer, StepRunner run, const Problem& problem,
                                const DeviceInfo& device, const PlanOptions& options);

}  // namespace kernelserve::pairformer
