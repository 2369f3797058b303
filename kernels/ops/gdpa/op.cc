#include "kernels/lib/attention/variant.h"

namespace kernelserve::gdpa {
namespace {

attention::Variant VariantOf(const Problem& problem) {
  attention::Variant variant(problem);
  variant.params.activation = attention::Activation::kGeluTanh;
  return variant;
}

OpDef Gdpa() {
  return {
      .name = "gdpa",
      .doc = "Generalised dot-product attention: gelu_tanh(scale * q * k^T) * v.",
      .inputs = attention::PackedInputs(/*separate_keys=*/true),
      .outputs = {{"out", "Shaped like q, with a head size of Dv."}},
      .attrs = attention::WithAttentionAttrs(
          {{"scale", AttrType::kFloat, 1.0, "Multiplies the scores."}},
          {"max_seqlen_q", "max_seqlen_k"}),
      .infer = attention::InferAsAttention,
  };
}

// Hopper's backward kernel has the slope of silu only.
const bool kRegistered =
    RegisterVariant(Gdpa(), VariantOf) &&
    RegisterVariant(attention::BackwardOf(Gdpa()), VariantOf, /*on_hopper=*/false);

}  // namespace

}  // namespace kernelserve::gdpa
