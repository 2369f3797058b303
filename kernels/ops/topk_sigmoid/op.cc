#include "kernels/ops/topk_sigmoid/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/eps.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::topk_sigmoid {
namespace {

int64_t KeptGroups(const Problem& problem) {
  return problem.GetInt(problem.has_attr("topk_groups") ? "topk_groups" : "groups");
}

Status CheckCounts(const Problem& problem, int64_t experts) {
  const int64_t groups = problem.GetInt("groups");
  if (groups < 1 || experts % groups != 0 || (groups > 1 && groups == experts)) {
    return InvalidArgument("attribute 'groups' is ", groups, "; expected 1, or a number that cuts ",
                           "the ", experts, " experts into equal groups of 2 or more");
  }
  const int64_t kept = KeptGroups(problem);
  if (kept < 1 || kept > groups) {
    return InvalidArgument("attribute 'topk_groups' is ", kept, "; expected 1 to ", groups);
  }
  if (!problem.has_attr("k")) return InvalidArgument("attribute 'k' is missing");
  const int64_t most = experts / groups * kept;
  if (const int64_t k = problem.GetInt("k"); k < 1 || k > most) {
    return InvalidArgument("attribute 'k' is ", k, "; expected 1 to ", most,
                           ", the experts of the groups that are kept");
  }
  return {};
}

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& logits = problem.input(kLogits);
  if (logits.rank() == 0 || logits.dim(-1) < 1 || logits.dim(-1) > kMaxExperts) {
    return BadInput(problem, kLogits, StrCat("[...,G] with G from 1 to ", kMaxExperts));
  }
  KS_RETURN_IF_ERROR(ExpectShape(problem, kBias, {logits.dim(-1)}, "[G]"));
  KS_RETURN_IF_ERROR(CheckCounts(problem, logits.dim(-1)));
  KS_RETURN_IF_ERROR(ExpectNonNegativeF32(problem, "scale"));
  Shape shape = logits.shape;
  shape.back() = problem.GetInt("k");
  return Inferred{
      .outputs = {{DType::kI32, shape}, {problem.GetDType("out_dtype", logits.dtype), shape}},
      .flops = static_cast<double>(logits.elements() * (logits.dim(-1) + 64))};
}

const bool kRegistered = RegisterOp({
    .name = "topk_sigmoid",
    .doc = "Routes tokens as DeepSeek-V3 does: the k experts of greatest sigmoid(logit) + bias in "
           "the best groups, with their sigmoids as weights.",
    .inputs = {{"logits", FloatDTypes(), "[...,G]"},
               {"bias", FloatDTypes(), "[G]. It changes the choice, and not the weights.", true}},
    .outputs = {{"ids", "i32 [...,k], best first. Ties go to the lower index."},
                {"weights", "[...,k]"}},
    .attrs =
        {
            {"k", AttrType::kInt, std::nullopt, "Experts for each token. Required."},
            {"groups", AttrType::kInt, int64_t{1},
             "Equal runs of experts, each of which scores the sum of its best two."},
            {"topk_groups", AttrType::kInt, std::nullopt,
             "How many of the best groups the experts come from. By default, all."},
            {"renormalize", AttrType::kBool, true, "Divides the weights by their sum."},
            {"scale", AttrType::kFloat, 1.0, "Multiplies the weights, last."},
            OutDTypeAttr("Of the weights. By default, that of the logits."),
        },
    .infer = Infer,
    .rows = RowsBeforeLastAxes(1, {"logits"}),
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& logits = problem.input(kLogits);
  return {.rows = logits.elements() / logits.dim(-1),
          .experts = static_cast<int>(logits.dim(-1)),
          .k = static_cast<int>(problem.GetInt("k")),
          .groups = static_cast<int>(problem.GetInt("groups")),
          .kept_groups = static_cast<int>(KeptGroups(problem)),
          .renormalize = problem.GetBool("renormalize"),
          .scale = static_cast<float>(problem.GetFloat("scale")),
          .dtype = logits.dtype,
          .bias_dtype = problem.has_input(kBias) ? problem.input(kBias).dtype : DType::kF32,
          .out_dtype = problem.output(kWeights).dtype};
}

Params Params::Bind(const LaunchArgs& args) const {
  Params p = *this;
  p.logits = args.inputs[kLogits];
  p.bias = args.inputs[kBias];
  p.ids = static_cast<int32_t*>(args.outputs[kIds]);
  p.weights = args.outputs[kWeights];
  return p;
}

}  // namespace kernelserve::topk_sigmoid
