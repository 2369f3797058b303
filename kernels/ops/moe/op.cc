#include "kernels/ops/moe/op.h"

#include <algorithm>
#include <span>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/eps.h"
#include "kernels/lib/grouped/params.h"
#include "kernels/lib/quantized/schema.h"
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

// The problem with floating weights in place of those in block-scaled FP8 or MXFP4.
Result<Problem> WithFloatingWeights(Problem problem) {
  for (const auto& [weights, scale] : kMatrices) {
    if (!problem.has_input(weights) || IsMxfp8(problem, weights, scale)) continue;
    const int rank = weights < kSharedGateUp ? 3 : 2;
    KS_ASSIGN_OR_RETURN(problem, quantized::Dequantized(problem, weights, scale, rank));
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, weights, kX));
  }
  return problem;
}

Status CheckSharedExpert(const Problem& problem, const Params& p) {
  const bool shared = problem.has_input(kSharedDown);
  if (problem.has_input(kSharedGateUp) != shared || problem.has_input(kSharedGateUpScale) ||
      problem.has_input(kSharedDownScale)) {
    return InvalidArgument("a shared expert needs both 'shared_gate_up' and 'shared_down'");
  }
  if (!shared) return {};
  KS_RETURN_IF_ERROR(ExpectRank(problem, kSharedDown, 2, "[H,S]"));
  const int64_t inner = problem.input(kSharedDown).dim(1);
  KS_RETURN_IF_ERROR(ExpectShape(problem, kSharedDown, {p.hidden, inner}, "[H,S]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kSharedGateUp, {2 * inner, p.hidden}, "[2S,H]"));
  const TensorSpec activations = {p.dtype, {p.tokens, 2 * inner}};
  return activations.Validate().WithContext("the shared expert's activations");
}

// The weights of `problem` are floating or MXFP8.
Status CheckOptions(const Problem& problem) {
  const Params p = ParamsOf(problem);
  for (const auto& [weights, scale] : std::span(kMatrices).first(2)) {
    KS_RETURN_IF_ERROR(
        mxfp8::ExpectScales(problem, weights, scale, mxfp8::LayoutOf(problem, weights)));
  }
  KS_RETURN_IF_ERROR(ExpectShape(problem, kGateUpBias, {p.experts, 2 * p.inner}, "[G,2I]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kDownBias, {p.experts, p.hidden}, "[G,H]"));
  for (const int bias : {kGateUpBias, kDownBias}) {
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, bias, kX));
  }
  for (const char* attr : {"swiglu_alpha", "swiglu_limit"}) {
    KS_RETURN_IF_ERROR(ExpectNonNegativeF32(problem, attr));
  }
  return CheckSharedExpert(problem, p);
}

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(quantized::CheckPrecision(problem, kGateUpScale));
  KS_ASSIGN_OR_RETURN(const Problem floating, WithFloatingWeights(problem));
  KS_RETURN_IF_ERROR(CheckShapes(floating));
  KS_RETURN_IF_ERROR(CheckOptions(floating));
  const Params params = ParamsOf(problem);
  const auto pairs = static_cast<double>(params.pairs());
  const auto shared = static_cast<double>(
      problem.has_input(kSharedDown) ? params.tokens * DepthOf(problem, kSharedDown) : 0);
  auto bytes = static_cast<double>(2 * problem.input(kX).bytes() + problem.input(kIds).bytes() +
                                   problem.input(kWeights).bytes());
  // An expert that no token chose is never read.
  const double used_share = std::min(1.0, pairs / static_cast<double>(params.experts));
  for (const auto& [weights, scale] : kMatrices) {
    bytes += (weights < kSharedGateUp ? used_share : 1) *
             quantized::StoredBytes(problem, weights, scale);
  }
  return Inferred{
      .outputs = {problem.input(kX)},
      .flops = 6 * (pairs * static_cast<double>(params.inner) + shared) *
               static_cast<double>(params.hidden),
      .bytes = bytes,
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
            {"w_gate_up", quantized::WeightDTypes(),
             "[G,2I,H], the gate's rows first. In the dtype of x, or quantised."},
            {"w_down", quantized::WeightDTypes(), "[G,H,I]. In the dtype of x, or quantised."},
            {"ids", IndexDTypes(), "[T,k]: each token's experts. An id of -1 adds nothing."},
            {"weights", FloatDTypes(), "[T,k]"},
            {"w_gate_up_scale", quantized::ScaleDTypes(),
             "The scales of a w_gate_up in MXFP8, block-scaled FP8 or MXFP4.", true},
            {"w_down_scale", quantized::ScaleDTypes(), "The same for w_down.", true},
            {"gate_up_bias", FloatDTypes(), "[G,2I], in the dtype of x.", true},
            {"down_bias", FloatDTypes(), "[G,H], in the dtype of x.", true},
            {"shared_gate_up", quantized::WeightDTypes(),
             "[2S,H]: of an expert that every token takes, with a weight of 1.", true},
            {"shared_down", quantized::WeightDTypes(), "[H,S]", true},
            {"shared_gate_up_scale", quantized::ScaleDTypes(),
             "The scales of a shared_gate_up in block-scaled FP8 or MXFP4.", true},
            {"shared_down_scale", quantized::ScaleDTypes(), "The same for shared_down.", true},
        },
    .outputs = {{"out", "[T,H]"}},
    .attrs = {mxfp8::LayoutAttr(),
              quantized::PrecisionAttr(),
              {"activation",
               AttrType::kString,
               "swiglu",
               "clamped_swiglu is gpt-oss's: g * sigmoid(alpha * g) * (u + 1), with the gate g at "
               "most the limit, and u within it.",
               {"swiglu", "clamped_swiglu"}},
              {"swiglu_alpha", AttrType::kFloat, 1.702, "Of clamped_swiglu."},
              {"swiglu_limit", AttrType::kFloat, 7.0, "Of clamped_swiglu."}},
    .infer = Infer,
    .describe_error = DescribeError,
    .rows = RowRule{{"x", "ids", "weights"}},
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  return {.tokens = problem.input(kX).dim(0),
          .choices = problem.input(kIds).dim(1),
          .experts = problem.input(kDown).dim(0),
          .hidden = problem.input(kX).dim(1),
          .inner = DepthOf(problem, kDown),
          .dtype = problem.input(kX).dtype,
          .id_dtype = problem.input(kIds).dtype,
          .weight_dtype = problem.input(kWeights).dtype};
}

Activation ActivationOf(const Problem& problem) {
  return {.clamped = problem.GetString("activation") != "swiglu",
          .alpha = static_cast<float>(problem.GetFloat("swiglu_alpha")),
          .limit = static_cast<float>(problem.GetFloat("swiglu_limit"))};
}

int64_t DepthOf(const Problem& problem, int weights) {
  const TensorSpec& w = problem.input(weights);
  const bool in_blocks = w.rank() > (weights < kSharedGateUp ? 3 : 2);
  return in_blocks ? w.dim(-2) * quantized::kMxfp4Block : w.dim(-1);
}

bool IsMxfp8(const Problem& problem, int weights, int scale) {
  return weights < kSharedGateUp && problem.has_input(scale) &&
         !quantized::HasFp8(problem, scale) && problem.input(weights).rank() == 3;
}

Status DeclineOptions(const Problem& problem) {
  for (const auto& [weights, scale] : kMatrices) {
    if (problem.has_input(scale) && !IsMxfp8(problem, weights, scale)) {
      return Decline("it takes no block-scaled FP8 or MXFP4 weights");
    }
  }
  for (int input = kGateUpBias; input < std::ssize(problem.inputs); ++input) {
    if (problem.has_input(input))
      return Decline("it takes no '", problem.op->inputs[input].name, "'");
  }
  return ActivationOf(problem).clamped ? Decline("it has no clamped_swiglu") : Status();
}

}  // namespace kernelserve::moe
