#include "kernels/ops/add/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"

namespace kernelserve::add {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& a = problem.input(kA);
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, kB, kA));
  const std::optional<Shape> shape = BroadcastShapes(a.shape, problem.input(kB).shape);
  if (!shape) {
    return BadInput(problem, kB,
                    StrCat("a shape that broadcasts with that of 'a', ", ShapeToString(a.shape)));
  }
  const TensorSpec out = {problem.GetDType("out_dtype", a.dtype), *shape};
  KS_RETURN_IF_ERROR(out.Validate().WithContext("output 'out'"));
  return Inferred{.outputs = {out}, .flops = static_cast<double>(out.elements())};
}

const bool kRegistered = RegisterOp({
    .name = "add",
    .doc = "out = a + b, with NumPy's broadcasting.",
    .inputs = {{"a", FloatDTypes(), "Any shape."},
               {"b", FloatDTypes(), "The dtype of a, and a shape that broadcasts with it."}},
    .outputs = {{"out", "The broadcast shape."}},
    .attrs = {{"out_dtype",
               AttrType::kDType,
               std::nullopt,
               "The dtype of out; by default that of the inputs.",
               {"f32", "f16", "bf16"}}},
    .infer = Infer,
});

}  // namespace
}  // namespace kernelserve::add
