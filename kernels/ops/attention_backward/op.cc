#include "kernels/ops/attention_backward/op.h"

#include "kernels/core/registry.h"

namespace kernelserve::attention_backward {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const Problem forward, attention::AsAttention(problem));
  return attention::InferVariant(problem, forward);
}

OpDef AttentionBackward() {
  OpDef op = attention::Schema();
  op.inputs[attention::kK].doc = "Keys [B,Sk,Hk,D], or [Tk,Hk,D] with cu_seqlens_k.";
  op.inputs.erase(op.inputs.begin() + attention::kBlockTable);
  op.inputs.push_back({"out", FloatDTypes(), "The forward pass's out."});
  op.inputs.push_back({"lse", {DType::kF32}, "The forward pass's lse."});
  op.infer = Infer;
  op.describe_error = attention::DescribeSequenceError;
  return attention::BackwardOf(std::move(op));
}

const bool kRegistered = RegisterOp(AttentionBackward());

}  // namespace

attention::Variant VariantOf(const Problem& problem) {
  attention::Variant variant(problem);
  variant.params.softmax_heads = variant.params.base.q_heads;
  return variant;
}

}  // namespace kernelserve::attention_backward
