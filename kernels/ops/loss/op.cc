#include "kernels/ops/loss/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::reduction::loss {
namespace {

Axes ClassAxis(const Problem& problem) {
  return problem.input(kX).rank() == 1 ? Axes{0, 1} : Axes{1, 2};
}

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  Shape losses = x.shape;
  if (problem.op->name == "mse_loss") {
    KS_RETURN_IF_ERROR(ExpectShape(problem, kTarget, losses, "that of x"));
  } else {
    if (x.rank() == 0) return BadInput(problem, kX, "[N,C], [N,C,...] or [C]");
    losses = ClassAxis(problem).RemovedFrom(x.shape);
    KS_RETURN_IF_ERROR(ExpectShape(problem, kTarget, losses, "that of logits without the classes"));
  }
  if (ReductionOf(problem) != Reduction::kNone) losses.clear();
  return Inferred{.outputs = {{problem.GetDType("out_dtype", x.dtype), losses}, x},
                  .flops = static_cast<double>(x.elements())};
}

std::string DescribeBadClass(const Problem& problem, const ErrorWord& word) {
  return StrCat("input 'target' holds ", word.value, " at position ", word.position,
                "; expected one of the ", problem.input(kX).dim(ClassAxis(problem).first),
                " classes, from 0, or ignore_index (", problem.GetInt("ignore_index"), ")");
}

bool Register(OpDef op) {
  op.outputs = {{"out", "A scalar, or with reduction=none the shape of target."},
                {"grad", "The gradient of out, or of its sum, by the first input.", true}};
  op.attrs.insert(
      op.attrs.begin(),
      {{"reduction", AttrType::kString, "mean", "Over the losses.", {"mean", "sum", "none"}},
       OutDTypeAttr()});
  op.infer = Infer;
  return RegisterOp(std::move(op));
}

bool RegisterAll() {
  Register({.name = "mse_loss",
            .doc = "(x - target)^2.",
            .inputs = {{"x", FloatDTypes(), "Any shape."},
                       {"target", FloatDTypes(), "Shaped like x."}}});
  return Register({.name = "cross_entropy",
                   .doc = "-log softmax(logits) at each target class.",
                   .inputs = {{"logits", FloatDTypes(), "[N,C], [N,C,...] or [C]."},
                              {"target", IndexDTypes(), "The shape of logits without C."}},
                   .attrs = {{"ignore_index", AttrType::kInt, int64_t{-100},
                              "A target that has no loss, and does not count in the mean."}},
                   .describe_error = DescribeBadClass});
}

const bool kRegistered = RegisterAll();

}  // namespace

Reduction ReductionOf(const Problem& problem) {
  const std::string& name = problem.GetString("reduction");
  if (name == "none") return Reduction::kNone;
  return name == "sum" ? Reduction::kSum : Reduction::kMean;
}

CrossEntropy::CrossEntropy(const Problem& problem)
    : shape(ReduceShape::Of(problem.input(kX).shape, ClassAxis(problem))),
      classes{shape.results, problem.input(kTarget).dtype, shape.length, true,
              problem.GetInt("ignore_index")},
      operands(problem) {}

}  // namespace kernelserve::reduction::loss
