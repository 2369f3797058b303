#include "kernels/ops/gdpa/op.h"

#include "kernels/core/registry.h"

namespace kernelserve::gdpa {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const Problem forward, attention::AsAttention(problem));
  return attention::InferVariant(problem, forward);
}

const bool kRegistered = RegisterOp({
    .name = "gdpa",
    .doc = "Generalised dot-product attention: gelu_tanh(scale * q * k^T) * v.",
    .inputs = attention::PackedInputs(/*separate_keys=*/true),
    .outputs = {{"out", "Shaped like q, with a head size of Dv."}},
    .attrs =
        attention::WithAttentionAttrs({{"scale", AttrType::kFloat, 1.0, "Multiplies the scores."}},
                                      {"max_seqlen_q", "max_seqlen_k"}),
    .infer = Infer,
    .describe_error = attention::DescribeSequenceError,
});

}  // namespace

attention::Variant VariantOf(const Problem& problem) {
  attention::Variant variant(problem);
  variant.params.activation = attention::Activation::kGeluTanh;
  return variant;
}

}  // namespace kernelserve::gdpa
