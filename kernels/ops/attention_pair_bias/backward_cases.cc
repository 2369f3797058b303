#include "kernels/lib/backward/testing/sublayers.h"
#include "kernels/ops/attention_pair_bias/op.h"

namespace kernelserve::attention_pair_bias {
namespace {

std::vector<double> Gradient(const ReferenceRequest& request) {
  const TensorSpec& x = request.problem.input(kX);
  const int64_t n = x.dim(-2);
  return backward::GatedAttentionGradient(
      request,
      {.count = x.rank() == 3 ? x.dim(0) : 1,
       .tokens = n,
       .row = [n](int64_t entry, int64_t token) { return entry * n + token; },
       .bias = [n](int64_t entry, int64_t i, int64_t j) { return (entry * n + i) * n + j; },
       .z = kZ,
       .pair_norm = kPairNormWeight,
       .q_bias = kQBias,
       .unmask_empty = request.problem.GetString("fully_masked") == "unmasked"});
}

std::vector<Case> Cases() {
  return backward::WithDOut((*FindSuite("attention_pair_bias"))->cases());
}

const bool kRegistered =
    RegisterSuite({.op = "attention_pair_bias_backward", .cases = Cases, .reference = Gradient});

}  // namespace
}  // namespace kernelserve::attention_pair_bias
