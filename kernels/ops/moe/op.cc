#include "kernels/ops/moe/op.h"

#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/grouped/params.h"
#include "kernels/ops/mxfp8/op.h"

namespace kernelserve::moe {
namespace {

Status CheckShapes(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectRank(problem, kX, 2, "[T,H]"));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kDown, 3, "[G,H,I]"));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kIds, 2, "[T,k]"));
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(ExpectShape(problem, kDown, {p.experts, p.hidden, p.inner}, "[G,H,I]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kGateUp, {p.experts, 2 * p.inner, p.hidden}, "[G,2I,H]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kIds, {p.tokens, p.choices}, "[T,k]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kWeights, {p.tokens, p.choices}, "[T,k]"));
  if (p.experts < 1 || p.experts > grouped::kMaxGroups) {
    return BadInput(problem, kDown, StrCat("1 to ", grouped::kMaxGroups, " experts"));
  }
  const TensorSpec activations = {p.dtype, {p.pairs(), std::max(p.hidden, 2 * p.inner)}};
  return activations.Validate().WithContext("the experts' activations");
}

Status CheckWeights(const Problem& problem, int weights, int scale) {
  if (IsFloat(problem.input(weights).dtype)) {
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, weights, kX));
  }
  return mxfp8::ExpectScales(problem, weights, scale, mxfp8::LayoutOf(problem, weights));
}

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(CheckShapes(problem));
  KS_RETURN_IF_ERROR(CheckWeights(problem, kGateUp, kGateUpScale));
  KS_RETURN_IF_ERROR(CheckWeights(problem, kDown, kDownScale));
  const Params params = ParamsOf(problem);
  const auto bytes = [&](int input) {
    return problem.has_input(input) ? static_cast<double>(problem.input(input).bytes()) : 0;
  };
  const auto pairs = static_cast<double>(params.pairs());
  // An expert that no token chose is never read.
  const double used_share = std::min(1.0, pairs / static_cast<double>(params.experts));
  return Inferred{
      .outputs = {problem.input(kX)},
      .flops = 6 * pairs * static_cast<double>(params.hidden * params.inner),
      .bytes =
          2 * bytes(kX) + bytes(kIds) + bytes(kWeights) +
          used_share * (bytes(kGateUp) + bytes(kDown) + bytes(kGateUpScale) + bytes(kDownScale)),
  };
}

std::string DescribeError(const Problem& problem, const ErrorWord& word) {
  const Params params = ParamsOf(problem);
  return StrCat("input 'ids' holds ", word.value, " at [", word.position / params.choices, ",",
                word.position % params.choices, "]; expected an expert from 0 to ",
                params.experts - 1, ", or -1 for none");
}

const bool kRegistered = RegisterOp({
    .name = "moe",
    .doc = "A mixture-of-experts layer: the sum over each token's experts of "
           "weight * down(silu(gate(x)) * up(x)).",
    .inputs =
        {
            {"x", FloatDTypes(), "[T,H]"},
            {"w_gate_up", mxfp8::ElementOrFloatDTypes(),
             "[G,2I,H], the gate's rows first. In the dtype of x, or MXFP8."},
            {"w_down", mxfp8::ElementOrFloatDTypes(), "[G,H,I]. In the dtype of x, or MXFP8."},
            {"ids", IndexDTypes(), "[T,k]: each token's experts. An id of -1 adds nothing."},
            {"weights", FloatDTypes(), "[T,k]"},
            {"w_gate_up_scale", mxfp8::ScaleDTypes(), "The scales of an MXFP8 w_gate_up.", true},
            {"w_down_scale", mxfp8::ScaleDTypes(), "The scales of an MXFP8 w_down.", true},
        },
    .outputs = {{"out", "[T,H]"}},
    .attrs = {mxfp8::LayoutAttr()},
    .infer = Infer,
    .describe_error = DescribeError,
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  return {.tokens = problem.input(kX).dim(0),
          .choices = problem.input(kIds).dim(1),
          .experts = problem.input(kDown).dim(0),
          .hidden = problem.input(kX).dim(1),
          .inner = problem.input(kDown).dim(2),
          .dtype = problem.input(kX).dtype,
          .id_dtype = problem.input(kIds).dtype,
          .weight_dtype = problem.input(kWeights).dtype};
}

}  // namespace kernelserve::moe
