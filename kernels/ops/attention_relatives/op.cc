#include "kernels/ops/attention_relatives/op.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/ops/attention/schema.h"

namespace kernelserve::relatives {
namespace {

// Passes for an input that the operator does not have.
Status ExpectLike(const Problem& problem, std::string_view input, const TensorSpec& like,
                  std::string_view meaning) {
  const int index = problem.op->InputIndex(input);
  if (index < 0 || problem.input(index) == like) return {};
  return BadInput(problem, index, StrCat(like, ", ", meaning));
}

Status CheckHstuAttrs(const Problem& problem, int64_t heads) {
  for (const char* name : {"alpha", "attn_scale"}) {
    if (problem.has_attr(name) &&
        std::abs(problem.GetFloat(name)) > std::numeric_limits<float>::max()) {
      return InvalidArgument("attribute '", name, "' is ", problem.GetFloat(name),
                             "; expected a finite f32");
    }
  }
  for (const char* name : {"contextual_len", "max_attn_len", "num_softmax_heads"}) {
    if (problem.has_attr(name) && problem.GetInt(name) < 0) {
      return InvalidArgument("attribute '", name, "' is ", problem.GetInt(name),
                             "; expected 0 or more");
    }
  }
  if (problem.has_attr("num_softmax_heads") && problem.GetInt("num_softmax_heads") > heads) {
    return InvalidArgument("attribute 'num_softmax_heads' is ", problem.GetInt("num_softmax_heads"),
                           "; expected at most ", heads, ", the heads of q");
  }
  return {};
}

Result<Inferred> Infer(const Problem& problem) {
  const OpDef& op = *problem.op;
  const TensorSpec& q = problem.input(attention::kQ);
  const bool self = op.name.starts_with("hstu_attn");
  if (self) KS_RETURN_IF_ERROR(ExpectLike(problem, "k", q, "as q is"));
  KS_ASSIGN_OR_RETURN(const Problem forward, AsAttention(problem));
  const attention::Params p = attention::ParamsOf(forward);
  const TensorSpec& out = forward.output(attention::kOut);
  KS_RETURN_IF_ERROR(CheckHstuAttrs(problem, p.q_heads));
  if (const int targets = op.InputIndex("num_targets"); targets >= 0) {
    KS_RETURN_IF_ERROR(ExpectShape(problem, targets, {p.batch}, "[B]"));
  }
  const double flops = forward.cost.flops * (self ? 0.5 : 1);  // hstu_attn is causal.
  if (!op.name.ends_with("_backward")) return Inferred{.outputs = {out}, .flops = flops};

  for (const char* input : {"out", "d_out"}) {
    KS_RETURN_IF_ERROR(ExpectLike(problem, input, out, "as the forward pass's out is"));
  }
  KS_RETURN_IF_ERROR(
      ExpectLike(problem, "lse", forward.output(attention::kLse), "as the forward pass's lse is"));
  // By convention five products against the forward pass's two, however many a kernel takes.
  return Inferred{.outputs = {q, problem.input(attention::kK), problem.input(attention::kV)},
                  .flops = 2.5 * flops};
}

std::string DescribeError(const Problem& problem, const ErrorWord& word) {
  if (word.code != kBadTargets) return DescribeSequenceError(problem, word);
  return StrCat("num_targets[", word.position, "] is ", word.value,
                "; expected a count from 0 to the queries of that sequence");
}

bool Register(OpDef op) {
  if (op.outputs.empty()) op.outputs = {{"out", "Shaped like q, with a head size of Dv."}};
  op.infer = Infer;
  op.describe_error = DescribeError;
  return RegisterOp(std::move(op));
}

OpDef BackwardOf(OpDef op) {
  op.doc = "The gradients of " + op.name + "'s q, k and v, given that of its output.";
  op.name += "_backward";
  op.inputs.push_back({"d_out", FloatDTypes(), "The gradient of out, in its shape and dtype."});
  op.outputs = {{"dq", "Shaped like q."}, {"dk", "Shaped like k."}, {"dv", "Shaped like v."}};
  return op;
}

// attention's own definitions of some attributes, after `attrs`.
std::vector<AttrDef> With(std::vector<AttrDef> attrs, std::initializer_list<std::string> names) {
  for (const AttrDef& attr : attention::Attributes()) {
    if (std::ranges::find(names, attr.name) != names.end()) attrs.push_back(attr);
  }
  return attrs;
}

std::vector<InputDef> PackedInputs(bool separate_keys, bool targets) {
  std::vector<InputDef> inputs = {
      {"q", FloatDTypes(), "Queries [Tq,Hq,D] with cu_seqlens_q, or else [B,Sq,Hq,D]."},
      {"k", FloatDTypes(),
       separate_keys ? "Keys [Tk,Hk,D] with cu_seqlens_k, or else [B,Sk,Hk,D]. Hk divides Hq."
                     : "Keys, shaped like q."},
      {"v", FloatDTypes(), "Values, shaped like k but with a head size of Dv."},
      attention::Inputs()[attention::kCuSeqlensQ]};
  if (separate_keys) inputs.push_back(attention::Inputs()[attention::kCuSeqlensK]);
  if (targets) {
    inputs.push_back(
        {"num_targets", IndexDTypes(), "[B]: how many of the last queries are targets.", true});
  }
  return inputs;
}

OpDef AttentionBackward() {
  OpDef op = {.name = "attention", .inputs = attention::Inputs(), .attrs = attention::Attributes()};
  op.inputs[attention::kK].doc = "Keys [B,Sk,Hk,D], or [Tk,Hk,D] with cu_seqlens_k.";
  op.inputs.erase(op.inputs.begin() + attention::kBlockTable);
  op.inputs.push_back({"out", FloatDTypes(), "The forward pass's out."});
  op.inputs.push_back({"lse", {DType::kF32}, "The forward pass's lse."});
  return BackwardOf(std::move(op));
}

AttrDef AttnScale() { return {"attn_scale", AttrType::kFloat, 1.0, "Multiplies each silu."}; }

OpDef Hstu() {
  return {
      .name = "hstu_attn",
      .doc = "HSTU's causal self-attention: attn_scale * silu(alpha * q * k^T) * v.",
      .inputs = PackedInputs(false, true),
      .attrs = With(
          {{"alpha", AttrType::kFloat, std::nullopt, "Multiplies the scores. By default 1/D."},
           AttnScale(),
           {"contextual_len", AttrType::kInt, int64_t{0},
            "The first tokens of a sequence, which see all but its targets."},
           {"max_attn_len", AttrType::kInt, int64_t{0}, "How far back a query sees; 0 for all."}},
          {"max_seqlen_q"}),
  };
}

OpDef HstuCross() {
  return {
      .name = "hstu_cross_attn",
      .doc = "HSTU's cross-attention: a softmax in the first heads, and a silu in the others.",
      .inputs = PackedInputs(true, true),
      .attrs = With({{"alpha", AttrType::kFloat, std::nullopt,
                      "Multiplies the scores. By default 1/sqrt(D)."},
                     AttnScale(),
                     {"num_softmax_heads", AttrType::kInt, int64_t{0},
                      "How many of the first query heads take a softmax."},
                     {"causal", AttrType::kBool, std::nullopt,
                      "Hides the keys after the diagonal. By default only with num_targets."}},
                    {"max_seqlen_q", "max_seqlen_k"}),
  };
}

OpDef Gdpa() {
  return {
      .name = "gdpa",
      .doc = "Generalised dot-product attention: gelu_tanh(scale * q * k^T) * v.",
      .inputs = PackedInputs(true, false),
      .attrs = With({{"scale", AttrType::kFloat, 1.0, "Multiplies the scores."}},
                    {"max_seqlen_q", "max_seqlen_k"}),
  };
}

const bool kRegistered = Register(AttentionBackward()) && Register(Hstu()) &&
                         Register(BackwardOf(Hstu())) && Register(HstuCross()) &&
                         Register(BackwardOf(HstuCross())) && Register(Gdpa());

}  // namespace
}  // namespace kernelserve::relatives
