#include "kernels/ops/attention_pair_bias/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/backward/schema.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::attention_pair_bias {
namespace {

// Returns the FLOPs of the bias's projection.
Result<double> CheckBias(const Problem& problem, int z, int norm_weight, int proj_weight) {
  KS_RETURN_IF_ERROR(pairformer::ExpectPairs(problem, z));
  KS_RETURN_IF_ERROR(pairformer::ExpectNorm(problem, norm_weight, z));
  KS_RETURN_IF_ERROR(ExpectRank(problem, proj_weight, 2, "[H,Cz]"));
  const int64_t heads = problem.input(proj_weight).dim(0);
  const TensorSpec& pairs = problem.input(z);
  KS_RETURN_IF_ERROR(ExpectShape(problem, proj_weight, {heads, pairs.dim(-1)}, "[H,Cz]"));
  return 2 * static_cast<double>(pairs.elements()) * static_cast<double>(heads);
}

// `pairs` is the input that has an entry for each two of the `tokens`.
Result<Inferred> InferAttention(const Problem& problem, int pairs, const Shape& tokens,
                                int64_t heads) {
  const TensorSpec& x = problem.input(kX);
  if (x.rank() == 0 || pairformer::Leading(x) != tokens || x.dim(-1) == 0) {
    return BadInput(problem, kX,
                    StrCat("[B,N,C] or [N,C] with C of 1 or more, as ",
                           Quote(problem.op->inputs[pairs].name), " is ", problem.input(pairs)));
  }
  KS_RETURN_IF_ERROR(ExpectShape(problem, kMask, tokens, x.rank() == 3 ? "[B,N]" : "[N]"));
  if (problem.has_input(kNormBias) && !problem.has_input(kNormWeight)) {
    return InvalidArgument("input 'norm.bias' needs input 'norm.weight'");
  }
  KS_RETURN_IF_ERROR(pairformer::ExpectNorm(problem, kNormWeight, kX));
  KS_RETURN_IF_ERROR(pairformer::ExpectHeads(problem, kQWeight, heads));
  const int64_t width = problem.input(kQWeight).dim(0);
  KS_RETURN_IF_ERROR(ExpectShape(problem, kQBias, {width}, "[H*D]"));
  const double keys_per_channel = static_cast<double>(x.dim(-2)) / static_cast<double>(x.dim(-1));
  return Inferred{.outputs = {x},
                  .flops = static_cast<double>(x.elements()) * static_cast<double>(width) *
                           (10 + 4 * keys_per_channel)};
}

Result<Inferred> Infer(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const double bias_flops,
                      CheckBias(problem, kZ, kPairNormWeight, kBiasWeight));
  KS_ASSIGN_OR_RETURN(Inferred inferred,
                      InferAttention(problem, kZ, pairformer::Leading(problem.input(kZ), 2),
                                     problem.input(kBiasWeight).dim(0)));
  inferred.flops += bias_flops;
  return inferred;
}

Result<Inferred> InferGated(const Problem& problem) {
  const TensorSpec& bias = problem.input(kBiasWeight);
  if (bias.rank() < 3 || bias.rank() > 4 || bias.dim(-2) != bias.dim(-1)) {
    return BadInput(problem, kBiasWeight, "shape [B,H,N,N] or [H,N,N]");
  }
  Shape tokens = pairformer::Leading(bias, 3);
  tokens.push_back(bias.dim(-1));
  return InferAttention(problem, kBiasWeight, tokens, bias.dim(-3));
}

Result<Inferred> InferBias(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const double flops,
                      CheckBias(problem, kBiasZ, kBiasNormWeight, kBiasProjWeight));
  const BiasParams p = BiasParamsOf(problem);
  TensorSpec out = {p.out_dtype, pairformer::Leading(problem.input(kBiasZ), 3)};
  out.shape.insert(out.shape.end(), {p.heads, p.n, p.n});
  KS_RETURN_IF_ERROR(out.Validate().WithContext("output 'out'"));
  return Inferred{.outputs = {out}, .flops = flops};
}

const OpDef kWhole = {
    .name = "attention_pair_bias",
    .doc =
        "AlphaFold 3's gated attention on the single representation, with a bias that is "
        "projected from the pair representation.",
    .inputs = {{"x", FloatDTypes(), "The single representation, [B,N,C] or [N,C]."},
               {"mask", MaskDTypes(), "[B,N] or [N]. A token with 0 is hidden as a key.", true},
               {"norm.weight", FloatDTypes(), "[C]. Without it, x is not normalised.", true},
               {"norm.bias", FloatDTypes(), "[C]", true},
               {"q_proj.weight", FloatDTypes(), "[H*D,C]"},
               {"k_proj.weight", FloatDTypes(), "[H*D,C]"},
               {"v_proj.weight", FloatDTypes(), "[H*D,C]"},
               {"gate.weight", FloatDTypes(), "[H*D,C]"},
               {"to_out.weight", FloatDTypes(), "[C,H*D]"},
               {"bias_proj.weight", FloatDTypes(), "[H,Cz]"},
               {"q_proj.bias", FloatDTypes(), "[H*D]", true},
               {"z", FloatDTypes(), "The pair representation, [B,N,N,Cz] or [N,N,Cz]."},
               {"pair_norm.weight", FloatDTypes(), "[Cz]"},
               {"pair_norm.bias", FloatDTypes(), "[Cz]", true}},
    .outputs = {{"out", "Like x."}},
    .attrs = pairformer::WithNormAttrs(
        {{"fully_masked",
          AttrType::kString,
          "mean",
          "What a batch entry attends to if its mask is all 0: mean weighs all keys alike, as "
          "subtracting 1e9 does (AlphaFold 3, OpenFold3); unmasked ignores the mask, as "
          "subtracting 1e6 does (Boltz).",
          {"mean", "unmasked"}},
         pairformer::ResidualAttr()}),
    .infer = Infer,
    .rows = RowsBeforeLastAxes(2, {"x", "mask", "z"}),
};

OpDef WithGivenBias(OpDef op) {
  op.name = "gated_attention";
  op.doc = "attention_pair_bias with a bias that has been projected already.";
  op.inputs.resize(kZ);
  op.inputs[kBiasWeight] = {"bias", FloatDTypes(), "[B,H,N,N] or [H,N,N], in a dtype of its own."};
  op.infer = InferGated;
  op.rows = RowsBeforeLastAxes(2, {"x", "mask", "bias"});
  return op;
}

const bool kRegistered = backward::RegisterSublayer(kWhole) && RegisterOp(WithGivenBias(kWhole));

const bool kBiasRegistered = RegisterOp({
    .name = "pair_bias",
    .doc = "An attention bias from a pair representation: out[h,i,j] = proj(LayerNorm(z[i,j]))[h].",
    .inputs = {{"z", FloatDTypes(), "[B,N,N,C] or [N,N,C]"},
               {"norm.weight", FloatDTypes(), "[C]"},
               {"norm.bias", FloatDTypes(), "[C]", true},
               {"proj.weight", FloatDTypes(), "[H,C]"}},
    .outputs = {{"out", "[B,H,N,N] or [H,N,N]"}},
    .attrs = pairformer::WithNormAttrs(
        {{"transpose", AttrType::kBool, false, "Takes out[h,i,j] from z[j,i]."}, OutDTypeAttr()}),
    .infer = InferBias,
    .rows = RowsBeforeLastAxes(3, {"z"}),
});

}  // namespace

BiasParams BiasParamsOf(const Problem& problem) {
  const TensorSpec& z = problem.input(kBiasZ);
  BiasParams p = {pairformer::OptionsOf(problem)};
  p.batch = z.rank() == 4 ? z.dim(0) : 1;
  p.n = z.dim(-2);
  p.channels = z.dim(-1);
  p.heads = problem.input(kBiasProjWeight).dim(0);
  p.transposed = problem.GetBool("transpose");
  p.out_dtype = problem.GetDType("out_dtype", z.dtype);
  return p;
}

}  // namespace kernelserve::attention_pair_bias
