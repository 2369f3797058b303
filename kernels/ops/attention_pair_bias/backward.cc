#include "kernels/lib/backward/attention.h"
#include "kernels/ops/attention_pair_bias/op.h"

namespace kernelserve::attention_pair_bias {
namespace {

void Backward(backward::Sequence& s) {
  const TensorSpec& x = s.problem().input(kX);
  GatedAttentionBackward(s, {.batch = x.rank() == 3 ? x.dim(0) : 1,
                             .rows = 1,
                             .tokens = x.dim(-2),
                             .unmask_empty = s.problem().GetString("fully_masked") == "unmasked",
                             .z = kZ,
                             .pair_norm_weight = kPairNormWeight,
                             .q_bias = kQBias});
}

const bool kRegistered = backward::RegisterSequence(
    {"attention_pair_bias_backward", "Batched GEMMs around a softmax.", Backward, true});

}  // namespace
}  // namespace kernelserve::attention_pair_bias
