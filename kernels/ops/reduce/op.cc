#include "kernels/ops/reduce/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"
#include "kernels/lib/reduce/row_rule.h"

namespace kernelserve::reduction::reduce {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& x = problem.input(0);
  KS_ASSIGN_OR_RETURN(const Axes axes, ReducedAxes(problem));
  if (problem.op->name == "max" && ShapeAlongAxis(problem).length == 0) {
    return BadInput(problem, 0, "at least one element to take the maximum of");
  }
  Shape shape = axes.RemovedFrom(x.shape);
  if (problem.GetBool("keepdim"))
    shape.insert(shape.begin() + axes.first, axes.end - axes.first, 1);
  return Inferred{.outputs = {{problem.GetDType("out_dtype", x.dtype), shape}},
                  .flops = static_cast<double>(x.elements())};
}

bool Register(const char* name, const char* doc) {
  return RegisterOp({
      .name = name,
      .doc = doc,
      .inputs = {{"x", FloatDTypes(), "Any shape."}},
      .outputs = {{"out", "The shape of x without the axis."}},
      .attrs = {{"axis", AttrType::kInt, std::nullopt, "By default, all of them."},
                {"keepdim", AttrType::kBool, false, "Keeps each reduced axis, with a size of 1."},
                OutDTypeAttr()},
      .infer = Infer,
      .rows = RowsBesideAxis(),
  });
}

const bool kRegistered = Register("sum", "The sum of x along an axis.") &&
                         Register("mean", "The mean of x along an axis.") &&
                         Register("max", "The largest value of x along an axis.");

}  // namespace
}  // namespace kernelserve::reduction::reduce
