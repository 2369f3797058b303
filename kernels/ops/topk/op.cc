#include "kernels/ops/topk/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"
#include "kernels/lib/select/rank_key.h"

namespace kernelserve::topk {
namespace {

bool HasSoftmax(const Problem& problem) { return problem.has_attr("renormalize"); }

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& x = problem.input(0);
  if (x.rank() == 0 || x.dim(-1) > selection::kMaxLength) {
    return BadInput(problem, 0, "[...,G] with G below 2^31");
  }
  if (!problem.has_attr("k")) return InvalidArgument("attribute 'k' is missing");
  const int64_t k = problem.GetInt("k");
  if (const int least = HasSoftmax(problem) ? 1 : 0; k < least || k > x.dim(-1)) {
    return InvalidArgument("attribute 'k' is ", k, "; expected ", least, " to ", x.dim(-1),
                           ", the last size of '", problem.op->inputs[0].name, "'");
  }
  Shape shape = x.shape;
  shape.back() = k;
  return Inferred{.outputs = {{HasSoftmax(problem) ? DType::kI32 : x.dtype, shape},
                              {problem.GetDType("out_dtype", x.dtype), shape}},
                  .flops = 3 * static_cast<double>(x.elements())};
}

const bool kTopkRegistered = RegisterOp({
    .name = "topk",
    .doc = "The k largest values along the last axis, and their positions.",
    .inputs = {{"x", FloatDTypes(), "[...,G]"}},
    .outputs = {{"values", "[...,k], largest first. NaN ranks above every number."},
                {"indices", "[...,k]. Ties go to the lower index."}},
    .attrs = {{"k", AttrType::kInt, std::nullopt, "From 0 to G. Required."},
              selection::IndexDTypeAttr()},
    .infer = Infer,
    .rows = RowsBeforeLastAxes(1, {"x"}),
});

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
            OutDTypeAttr("Of the weights. By default, that of the logits."),
        },
    .infer = Infer,
    .rows = RowsBeforeLastAxes(1, {"logits"}),
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& x = problem.input(0);
  Params p = {.rows = x.elements() / x.dim(-1),
              .length = x.dim(-1),
              .k = problem.GetInt("k"),
              .dtype = x.dtype};
  if (HasSoftmax(problem)) {
    p.value = problem.GetBool("renormalize") ? Value::kSoftmaxOfChosen : Value::kSoftmaxOfRow;
    std::swap(p.value_output, p.index_output);
  }
  p.value_dtype = problem.output(p.value_output).dtype;
  p.index_dtype = problem.output(p.index_output).dtype;
  return p;
}

}  // namespace kernelserve::topk
