#include "kernels/ops/triangle_attention/op.h"

#include <cmath>

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/backward/schema.h"

namespace kernelserve::triangle_attention {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  KS_RETURN_IF_ERROR(pairformer::ExpectPairs(problem, kX));
  KS_RETURN_IF_ERROR(
      ExpectShape(problem, kMask, pairformer::Leading(x), x.rank() == 4 ? "[B,N,N]" : "[N,N]"));
  KS_RETURN_IF_ERROR(pairformer::ExpectNorm(problem, kNormWeight, kX));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kBiasWeight, 2, "[H,C]"));
  const int64_t heads = problem.input(kBiasWeight).dim(0);
  KS_RETURN_IF_ERROR(ExpectShape(problem, kBiasWeight, {heads, x.dim(-1)}, "[H,C]"));
  KS_RETURN_IF_ERROR(pairformer::ExpectHeads(problem, kQWeight, heads));
  const auto width = static_cast<double>(problem.input(kQWeight).dim(0));
  const double keys_per_channel = static_cast<double>(x.dim(-2)) / static_cast<double>(x.dim(-1));
  return Inferred{.outputs = {x},
                  .flops = static_cast<double>(x.elements()) * width * (10 + 4 * keys_per_channel)};
}

Result<Inferred> InferCore(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectRank(problem, kCoreQ, 5, "[B,N,H,Q,D]"));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kCoreK, 5, "[B,N,H,K,D]"));
  const CoreParams p = CoreParamsOf(problem);
  if (p.head_size < 1 || p.head_size > pairformer::kMaxHeadSize) {
    return BadInput(problem, kCoreQ, StrCat("D from 1 to ", pairformer::kMaxHeadSize));
  }
  if (p.keys == 0 && p.queries > 0) return BadInput(problem, kCoreK, "at least one key");
  for (const int input : {kCoreK, kCoreV}) {
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, input, kCoreQ));
    KS_RETURN_IF_ERROR(ExpectShape(problem, input, {p.batch, p.rows, p.heads, p.keys, p.head_size},
                                   "[B,N,H,K,D]"));
  }
  KS_RETURN_IF_ERROR(
      ExpectShape(problem, kCoreBias, {p.batch, 1, p.heads, p.queries, p.keys}, "[B,1,H,Q,K]"));
  KS_RETURN_IF_ERROR(
      ExpectShape(problem, kCoreMask, {p.batch, p.rows, 1, 1, p.keys}, "[B,N,1,1,K]"));
  if (!(p.scale >= 1e-3F && p.scale <= 1e3F)) {
    return InvalidArgument("attribute 'scale' is ", p.scale, "; expected 0.001 to 1000");
  }
  const TensorSpec& q = problem.input(kCoreQ);
  return Inferred{.outputs = {q},
                  .flops = 4 * static_cast<double>(q.elements()) * static_cast<double>(p.keys)};
}

const bool kRegistered = backward::RegisterDroppedSublayer({
    .name = "triangle_attention",
    .doc = "AlphaFold's triangle attention on a pair representation, with its norm, projections "
           "and gate.",
    .inputs = {{"x", FloatDTypes(), "The pair representation, [B,N,N,C] or [N,N,C]."},
               {"mask", MaskDTypes(), "[B,N,N] or [N,N]. A pair with 0 is hidden as a key.", true},
               {"norm.weight", FloatDTypes(), "[C]"},
               {"norm.bias", FloatDTypes(), "[C]", true},
               {"q_proj.weight", FloatDTypes(), "[H*D,C]"},
               {"k_proj.weight", FloatDTypes(), "[H*D,C]"},
               {"v_proj.weight", FloatDTypes(), "[H*D,C]"},
               {"gate.weight", FloatDTypes(), "[H*D,C]"},
               {"to_out.weight", FloatDTypes(), "[C,H*D]"},
               {"bias_proj.weight", FloatDTypes(), "[H,C]"}},
    .outputs = {{"out", "Like x."}},
    .attrs = pairformer::WithNormAttrs(
        {{"node",
          AttrType::kString,
          "starting",
          "Pair [i,j] attends to the pairs [i,k] around the starting node, and to [k,j] around "
          "the ending node.",
          {"starting", "ending"}},
         {"transpose_bias", AttrType::kBool, false,
          "Key k's bias comes from pair [j,k] around the starting node, and from [k,i] around the "
          "ending node. This swaps the two indices, as the ending node of AlphaFold 3 and "
          "OpenFold3 does."},
         pairformer::ResidualAttr()}),
    .infer = Infer,
    .rows = RowsBeforeLastAxes(3, {"x", "mask"}),
});

const OpDef kCore = {
    .name = "triangle_attention_core",
    .doc =
        "softmax(scale * q * k^T + bias) * v, for N rows that share a bias and have a mask "
        "each. A row whose keys are all hidden gives the mean of v.",
    .inputs = {{"q", FloatDTypes(), "[B,N,H,Q,D]"},
               {"k", FloatDTypes(), "[B,N,H,K,D]"},
               {"v", FloatDTypes(), "[B,N,H,K,D]"},
               {"bias", FloatDTypes(), "[B,1,H,Q,K], in a dtype of its own."},
               {"mask", MaskDTypes(), "[B,N,1,1,K]. 0 hides a key.", true}},
    .outputs = {{"out", "Like q."}},
    .attrs = {{"scale", AttrType::kFloat, std::nullopt, "By default 1/sqrt(D)."}},
    .infer = InferCore,
    .rows = RowRule{{"q", "k", "v", "bias", "mask"}},
};

Result<Inferred> InferCoreBackward(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const Inferred forward, InferCore(problem));
  const TensorSpec& q = problem.input(kCoreQ);
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, backward::DOutOf(problem), kCoreQ));
  KS_RETURN_IF_ERROR(ExpectShape(problem, backward::DOutOf(problem), q.shape, "[B,N,H,Q,D]"));
  return Inferred{
      .outputs = {q, problem.input(kCoreK), problem.input(kCoreV), problem.input(kCoreBias)},
      .flops = 3 * forward.flops};
}

const bool kCoreRegistered = RegisterOp(kCore);
const bool kCoreBackwardRegistered =
    RegisterOp(backward::BackwardOf(kCore,
                                    {{"dq", "Like q."},
                                     {"dk", "Like k."},
                                     {"dv", "Like v."},
                                     {"d_bias", "Like bias: the sum over the N rows."}},
                                    InferCoreBackward));

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  Params p = {pairformer::OptionsOf(problem)};
  p.batch = x.rank() == 4 ? x.dim(0) : 1;
  p.n = x.dim(-2);
  p.channels = x.dim(-1);
  p.heads = problem.input(kBiasWeight).dim(0);
  p.head_size = problem.input(kQWeight).dim(0) / p.heads;
  p.ending = problem.GetString("node") == "ending";
  p.transposed_bias = p.ending != problem.GetBool("transpose_bias");
  return p;
}

CoreParams CoreParamsOf(const Problem& problem) {
  const TensorSpec& q = problem.input(kCoreQ);
  const double scale =
      problem.has_attr("scale") ? problem.GetFloat("scale") : 1 / std::sqrt(q.dim(4));
  return {.batch = q.dim(0),
          .rows = q.dim(1),
          .heads = q.dim(2),
          .queries = q.dim(3),
          .keys = problem.input(kCoreK).dim(3),
          .head_size = q.dim(4),
          .scale = static_cast<float>(scale),
          .dtype = q.dtype};
}

}  // namespace kernelserve::triangle_attention
