#include "kernels/ops/fused_linear/op.h"

#include <span>

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/eps.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::fused_linear {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  const TensorSpec& weight = problem.input(kWeight);
  const bool gated = problem.GetString("gate") != "none";
  if (x.rank() < 1) return BadInput(problem, kX, "[...,K]");
  if (weight.rank() != 2 || weight.dim(1) != x.dim(-1) || (gated && weight.dim(0) % 2 != 0)) {
    return BadInput(problem, kWeight,
                    StrCat(gated ? "[2N,K]" : "[N,K]", " with K = ", x.dim(-1), ", as 'x' is ", x));
  }
  TensorSpec out = {problem.GetDType("out_dtype", x.dtype), x.shape};
  out.shape.back() = weight.dim(0) / (gated ? 2 : 1);
  KS_RETURN_IF_ERROR(out.Validate().WithContext("output 'out'"));
  for (const int input : {kWeight, kBias, kNormWeight, kResidual}) {
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, input, kX));
  }
  KS_RETURN_IF_ERROR(ExpectShape(problem, kBias, {weight.dim(0)}, gated ? "[2N]" : "[N]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kNormWeight, {x.dim(-1)}, "[K]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kResidual, out.shape, "[...,N]"));
  KS_RETURN_IF_ERROR(ExpectNonNegativeF32(problem, "eps"));
  return Inferred{
      .outputs = {out},
      .flops = 2 * static_cast<double>(x.elements()) * static_cast<double>(weight.dim(0))};
}

const bool kRegistered = RegisterOp({
    .name = "fused_linear",
    .doc = "A linear layer with what surrounds it in a transformer: out = residual + "
           "gate(rms_norm(x) * weight^T + bias). Every input has the dtype of x.",
    .inputs =
        {
            {"x", FloatDTypes(), "[...,K]"},
            {"weight", FloatDTypes(), "[N,K]; with a gate [2N,K], the gate's rows first."},
            {"bias", FloatDTypes(), "One value for each row of weight.", true},
            {"norm_weight", FloatDTypes(), "[K]. Without it, x is not normalised.", true},
            {"residual", FloatDTypes(), "[...,N], added last.", true},
        },
    .outputs = {{"out", "[...,N]"}},
    .attrs = {EpsAttr(1e-6),
              {"gate", AttrType::kString, "none",
               "The activation of the first N products, which then multiply the other N.",
               GateNames()},
              OutDTypeAttr()},
    .infer = Infer,
    .rows = RowsBeforeLastAxes(1, {"x", "residual"}),
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  const TensorSpec& out = problem.output(0);
  return {.rows = Product(std::span(x.shape).first(x.shape.size() - 1)),
          .n = out.dim(-1),
          .k = x.dim(-1),
          .dtype = x.dtype,
          .out_dtype = out.dtype,
          .gate = ParseGate(problem.GetString("gate")),
          .eps = static_cast<float>(problem.GetFloat("eps")),
          .has_bias = problem.has_input(kBias),
          .has_norm = problem.has_input(kNormWeight),
          .has_residual = problem.has_input(kResidual)};
}

}  // namespace kernelserve::fused_linear
