#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention_backward {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(Inferred inferred, attention::InferAsAttention(problem));
  // Without a mask, planning refuses a call that asks for its gradient.
  inferred.outputs.push_back(
      problem.inputs[attention::kMask].value_or(TensorSpec{DType::kF32, {}}));
  return inferred;
}

OpDef AttentionBackward() {
  OpDef op = attention::Schema();
  op.inputs[attention::kK].doc = "Keys [B,Sk,Hk,D], or [Tk,Hk,D] with cu_seqlens_k.";
  op.inputs.erase(op.inputs.begin() + attention::kBlockTable);
  op.inputs.push_back({"out", FloatDTypes(), "The forward pass's out."});
  op.inputs.push_back({"lse", {DType::kF32}, "The forward pass's lse."});
  op.infer = Infer;
  op = attention::BackwardOf(std::move(op));
  op.outputs.push_back(
      {"d_mask", "Like a floating mask: summed over the axes that it is broadcast along.", true});
  return op;
}

attention::Variant VariantOf(const Problem& problem) {
  attention::Variant variant(problem);
  variant.params.softmax_heads = variant.params.base.q_heads;
  return variant;
}

const bool kRegistered = RegisterVariant(AttentionBackward(), VariantOf);

}  // namespace

}  // namespace kernelserve::attention_backward
