// The schema of an operator on two broadcast inputs.
#pragma once

#include <string>
#include <string_view>

#include "kernels/core/shape_checks.h"

namespace kernelserve::elementwise {

inline AttrDef OutDTypeAttr() {
  return {"out_dtype",
          AttrType::kDType,
          std::nullopt,
          "The dtype of out; by default that of the inputs.",
          {"f32", "f16", "bf16"}};
}

inline Result<Inferred> InferBroadcast(const Problem& problem) {
  const TensorSpec& a = problem.input(0);
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, 1, 0));
  const std::optional<Shape> shape = BroadcastShapes(a.shape, problem.input(1).shape);
  if (!shape) {
    return BadInput(problem, 1,
                    StrCat("a shape that broadcasts with that of 'a', ", ShapeToString(a.shape)));
  }
  const TensorSpec out = {problem.GetDType("out_dtype", a.dtype), *shape};
  KS_RETURN_IF_ERROR(out.Validate().WithContext("output 'out'"));
  return Inferred{.outputs = {out}, .flops = static_cast<double>(out.elements())};
}

inline OpDef BinarySchema(std::string_view name, std::string_view formula) {
  return {
      .name = std::string(name),
      .doc = StrCat("out = ", formula, ", with NumPy's broadcasting."),
      .inputs = {{"a", FloatDTypes(), "Any shape."},
                 {"b", FloatDTypes(), "The dtype of a, and a shape that broadcasts with it."}},
      .outputs = {{"out", "The broadcast shape."}},
      .attrs = {OutDTypeAttr()},
      .infer = InferBroadcast,
  };
}

}  // namespace kernelserve::elementwise
