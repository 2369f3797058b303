#include "kernels/ops/transition/op.h"

#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/backward/schema.h"

namespace kernelserve::transition {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  if (x.rank() < 1 || x.dim(-1) == 0) return BadInput(problem, kX, "[...,C] with C of 1 or more");
  KS_RETURN_IF_ERROR(ExpectShape(problem, kMask, pairformer::Leading(x), "[...]"));
  KS_RETURN_IF_ERROR(pairformer::ExpectNorm(problem, kNormWeight, kX));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kGateWeight, 2, "[F,C]"));
  const Params p = ParamsOf(problem);
  if (p.inner == 0) return BadInput(problem, kGateWeight, "[F,C] with F of 1 or more");
  KS_RETURN_IF_ERROR(ExpectShape(problem, kGateWeight, {p.inner, p.channels}, "[F,C]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kUpWeight, {p.inner, p.channels}, "[F,C]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kDownWeight, {p.channels, p.inner}, "[C,F]"));
  return Inferred{.outputs = {x},
                  .flops = 6 * static_cast<double>(x.elements()) * static_cast<double>(p.inner)};
}

const bool kRegistered = backward::RegisterSublayer({
    .name = "transition",
    .doc = "AlphaFold 3's transition: with y = LayerNorm(x), out = mask * "
           "down_proj(silu(gate_proj(y)) * up_proj(y)).",
    .inputs = {{"x", FloatDTypes(), "[...,C]"},
               {"mask", MaskDTypes(), "[...]. It multiplies the update, not the residual.", true},
               {"norm.weight", FloatDTypes(), "[C]"},
               {"norm.bias", FloatDTypes(), "[C]", true},
               {"gate_proj.weight", FloatDTypes(), "[F,C]"},
               {"up_proj.weight", FloatDTypes(), "[F,C]"},
               {"down_proj.weight", FloatDTypes(), "[C,F]"}},
    .outputs = {{"out", "Like x."}},
    .attrs = pairformer::WithNormAttrs({pairformer::ResidualAttr()}),
    .infer = Infer,
    .rows = RowsBeforeLastAxes(1, {"x", "mask"}),
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  Params p = {pairformer::OptionsOf(problem)};
  p.channels = x.dim(-1);
  p.rows = x.elements() / p.channels;
  p.inner = problem.input(kGateWeight).dim(0);
  return p;
}

}  // namespace kernelserve::transition
