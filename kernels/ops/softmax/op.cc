#include "kernels/core/registry.h"
#include "kernels/lib/out_dtype.h"
#include "kernels/lib/reduce/row_rule.h"
#include "kernels/lib/reduce/shape.h"

namespace kernelserve::reduction::softmax {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(ReducedAxes(problem).status());
  const TensorSpec& x = problem.input(0);
  return Inferred{.outputs = {{problem.GetDType("out_dtype", x.dtype), x.shape}},
                  .flops = static_cast<double>(x.elements())};
}

const bool kRegistered = RegisterOp({
    .name = "softmax",
    .doc = "exp(x) over its sum along an axis.",
    .inputs = {{"x", FloatDTypes(), "Any shape."}},
    .outputs = {{"out", "Shaped like x."}},
    .attrs = {{"axis", AttrType::kInt, int64_t{-1}, "A negative axis counts from the end."},
              OutDTypeAttr()},
    .infer = Infer,
    .rows = RowsBesideAxis(),
});

}  // namespace
}  // namespace kernelserve::reduction::softmax
