#include <algorithm>

#include "kernels/core/shape_checks.h"
#include "kernels/lib/attention/variant.h"

namespace kernelserve::hstu {
namespace {

bool IsCross(const Problem& problem) { return problem.op->InputIndex("cu_seqlens_k") >= 0; }

// Cross-attention is causal by default only when it has targets.
Attrs AttentionDefaults(const Problem& problem) {
  return {{"causal", IsCross(problem) && problem.has_input(problem.op->InputIndex("num_targets"))}};
}

Status CheckAttrs(const Problem& problem, int64_t heads) {
  KS_RETURN_IF_ERROR(attention::ExpectFinite(problem, {"alpha", "attn_scale"}));
  KS_RETURN_IF_ERROR(attention::ExpectAtLeast(
      problem, {"contextual_len", "max_attn_len", "num_softmax_heads"}, 0));
  if (problem.has_attr("num_softmax_heads") && problem.GetInt("num_softmax_heads") > heads) {
    return InvalidArgument("attribute 'num_softmax_heads' is ", problem.GetInt("num_softmax_heads"),
                           "; expected at most ", heads, ", the heads of q");
  }
  return {};
}

Result<Inferred> Infer(const Problem& problem) {
  if (!IsCross(problem)) {
    KS_RETURN_IF_ERROR(
        attention::ExpectLike(problem, "k", problem.input(attention::kQ), "as q is"));
  }
  KS_ASSIGN_OR_RETURN(Problem forward, attention::AsAttention(problem, AttentionDefaults(problem)));
  const attention::Params p = attention::ParamsOf(forward);
  KS_RETURN_IF_ERROR(CheckAttrs(problem, p.q_heads));
  KS_RETURN_IF_ERROR(ExpectShape(problem, problem.op->InputIndex("num_targets"), {p.batch}, "[B]"));
  if (!IsCross(problem)) forward.cost.flops /= 2;  // Self-attention's mask is about causal.
  return attention::InferVariant(problem, forward);
}

std::vector<InputDef> Inputs(bool separate_keys) {
  std::vector<InputDef> inputs = attention::PackedInputs(separate_keys);
  inputs.push_back(
      {"num_targets", IndexDTypes(), "[B]: how many of the last queries are targets.", true});
  return inputs;
}

AttrDef AttnScale() { return {"attn_scale", AttrType::kFloat, 1.0, "Multiplies each silu."}; }

OpDef SelfAttention() {
  return {
      .name = "hstu_attn",
      .doc = "HSTU's causal self-attention: attn_scale * silu(alpha * q * k^T) * v.",
      .inputs = Inputs(/*separate_keys=*/false),
      .outputs = {{"out", "Shaped like q, with a head size of Dv."}},
      .attrs = attention::WithAttentionAttrs(
          {{"alpha", AttrType::kFloat, std::nullopt, "Multiplies the scores. By default 1/D."},
           AttnScale(),
           {"contextual_len", AttrType::kInt, int64_t{0},
            "The first tokens of a sequence, which see all but its targets."},
           {"max_attn_len", AttrType::kInt, int64_t{0}, "How far back a query sees; 0 for all."}},
          {"max_seqlen_q"}),
      .infer = Infer,
  };
}

OpDef CrossAttention() {
  return {
      .name = "hstu_cross_attn",
      .doc = "HSTU's cross-attention: a softmax in the first heads, and a silu in the others.",
      .inputs = Inputs(/*separate_keys=*/true),
      .outputs = {{"out", "Shaped like q, with a head size of Dv."}},
      .attrs = attention::WithAttentionAttrs(
          {{"alpha", AttrType::kFloat, std::nullopt,
            "Multiplies the scores. By default 1/sqrt(D)."},
           AttnScale(),
           {"num_softmax_heads", AttrType::kInt, int64_t{0},
            "How many of the first query heads take a softmax."},
           {"causal", AttrType::kBool, std::nullopt,
            "Hides the keys after the diagonal. By default only with num_targets."}},
          {"max_seqlen_q", "max_seqlen_k"}),
      .infer = Infer,
  };
}

attention::Variant VariantOf(const Problem& problem) {
  attention::Variant variant(problem, AttentionDefaults(problem));
  attention::VariantParams& p = variant.params;
  p.gain = static_cast<float>(problem.GetFloat("attn_scale"));
  if (IsCross(problem)) {
    p.softmax_heads = problem.GetInt("num_softmax_heads");
  } else {
    p.hstu_mask = true;
    p.base.scale = 1.0F / static_cast<float>(std::max(p.base.head_dim, 1));
    p.contextual_len = std::min(problem.GetInt("contextual_len"), attention::kUnbounded);
    if (const int64_t reach = problem.GetInt("max_attn_len"); reach > 0) {
      p.max_attn_len = std::min(reach, attention::kUnbounded);
    }
  }
  if (problem.has_attr("alpha")) p.base.scale = static_cast<float>(problem.GetFloat("alpha"));
  return variant;
}

bool RegisterWithBackward(const OpDef& forward) {
  return RegisterVariant(forward, VariantOf) &&
         RegisterVariant(attention::BackwardOf(forward), VariantOf);
}

const bool kRegistered =
    RegisterWithBackward(SelfAttention()) && RegisterWithBackward(CrossAttention());

}  // namespace

}  // namespace kernelserve::hstu
