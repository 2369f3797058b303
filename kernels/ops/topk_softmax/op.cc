#include "kernels/ops/topk_softmax/op.h"

#include <limits>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"

namespace kernelserve::topk_softmax {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& logits = problem.input(kLogits);
  if (logits.rank() == 0 || logits.dim(-1) > std::numeric_limits<int32_t>::max()) {
    return BadInput(problem, kLogits, "[...,G] with G below 2^31");
  }
  if (!problem.has_attr("k")) return InvalidArgument("attribute 'k' is missing");
  const int64_t k = problem.GetInt("k");
  if (k < 1 || k > logits.dim(-1)) {
    return InvalidArgument("attribute 'k' is ", k, "; expected 1 to ", logits.dim(-1),
                           ", the last size of 'logits'");
  }
  Shape shape = logits.shape;
  shape.back() = k;
  return Inferred{
      .outputs = {{DType::kI32, shape}, {problem.GetDType("out_dtype", logits.dtype), shape}},
      .flops = 3 * static_cast<double>(logits.elements())};
}

const bool kRegistered = RegisterOp({
    .name = "topk_softmax",
    .doc = "Routes tokens: the k experts of greatest logit, and their softmax weights.",
    .inputs = {{"logits", FloatDTypes(), "[...,G]"}},
    .outputs = {{"ids", "i32 [...,k], best first. Ties go to the lower index."},
                {"weights", "[...,k]"}},
    .attrs =
        {
            {"k", AttrType::kInt, std::nullopt, "Experts for each token, from 1 to G. Required."},
            {"renormalize", AttrType::kBool, true,
             "The softmax runs over the chosen k, so they add up to 1; otherwise over all G."},
            {"out_dtype",
             AttrType::kDType,
             std::nullopt,
             "Of the weights. By default, that of the logits.",
             {"f32", "f16", "bf16"}},
        },
    .infer = Infer,
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& logits = problem.input(kLogits);
  return {.rows = logits.elements() / logits.dim(-1),
          .experts = logits.dim(-1),
          .k = problem.GetInt("k"),
          .renormalize = problem.GetBool("renormalize"),
          .dtype = logits.dtype,
          .out_dtype = problem.output(kWeights).dtype};
}

}  // namespace kernelserve::topk_softmax
