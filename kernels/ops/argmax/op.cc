#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/reduce/row_rule.h"
#include "kernels/lib/reduce/shape.h"
#include "kernels/lib/select/rank_key.h"

namespace kernelserve::argmax {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& x = problem.input(0);
  KS_ASSIGN_OR_RETURN(const reduction::Axes axes, reduction::ReducedAxes(problem));
  const int64_t length = reduction::ShapeAlongAxis(problem).length;
  if (length == 0 || length > selection::kMaxLength) {
    return BadInput(problem, 0, "from 1 to 2^31-1 elements along the axis");
  }
  Shape shape = axes.RemovedFrom(x.shape);
  if (problem.GetBool("keepdim") && x.rank() > 0) shape.insert(shape.begin() + axes.first, 1);
  return Inferred{.outputs = {{problem.GetDType("out_dtype", DType::kI64), shape}},
                  .flops = static_cast<double>(x.elements())};
}

const bool kRegistered = RegisterOp({
    .name = "argmax",
    .doc = "The position of the largest value along an axis: the first of equals, or of NaNs.",
    .inputs = {{"x", FloatDTypes(), "Any shape."}},
    .outputs = {{"out", "The shape of x without the axis."}},
    .attrs = {{"axis", AttrType::kInt, int64_t{-1}, "A negative axis counts from the end."},
              {"keepdim", AttrType::kBool, false, "Keeps the axis, with a size of 1."},
              selection::IndexDTypeAttr()},
    .infer = Infer,
    .rows = reduction::RowsBesideAxis(),
});

}  // namespace
}  // namespace kernelserve::argmax
