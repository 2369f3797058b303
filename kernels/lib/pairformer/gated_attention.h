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
  int z = kX;  // With -1, the bias itself stands in the place of its weight.
  int pair_norm_weight = kNormWeight;
  int q_bias = -1;
};

int64_t HeadsOf(const GatedAttention& layer, const Problem& problem);

// All that lies between the two gemms of a layer with one row, for a kernel that does it at once.
struct GatedHeads {
  const void* projected;  // [batch,tokens,4,heads,head_size]: q, k, v and the gate's logits.
  const void* bias;       // [batch,heads,tokens,tokens]
  TensorRef mask;
  void* gated;  // [batch,tokens,heads,head_size]
  int64_t batch, tokens, heads, head_size;
  bool unmask_empty;
};
using AttendAndGate = Status (*)(Stream*, const GatedHeads&);

Result<Plan> PlanGatedAttention(const GatedAttention& layer, StepRunner run, const Problem& problem,
                                const DeviceInfo& device, const PlanOptions& options,
                                AttendAndGate at_once = nullptr);

}  // namespace kernelserve::pairformer
