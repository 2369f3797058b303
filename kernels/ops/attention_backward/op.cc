#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention_backward {
namespace {

OpDef AttentionBackward() {
  OpDef op = attention::Schema();
  op.inputs[attention::kK].doc = "Keys [B,Sk,Hk,D], or [Tk,Hk,D] with cu_seqlens_k.";
  op.inputs.erase(op.inputs.begin() + attention::kBlockTable);
  op.inputs.push_back({"out", FloatDTypes(), "The forward pass's out."});
  op.inputs.push_back({"lse", {DType::kF32}, "The forward pass's lse."});
  op.infer = attention::InferAsAttention;
  return attention::BackwardOf(std::move(op));
}

attention::Variant VariantOf(const Problem& problem) {
  attention::Variant variant(problem);
  variant.params.softmax_heads = variant.params.base.q_heads;
  return variant;
}

const bool kRegistered = RegisterVariant(AttentionBackward(), VariantOf);

}  // namespace

}  // namespace kernelserve::attention_backward
