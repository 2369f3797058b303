#include "kernels/lib/quantized/schema.h"

#include "kernels/core/shape_checks.h"

namespace kernelserve::quantized {
namespace {

Result<Shape> Fp8Shape(const Problem& problem, int weights, int scales, int rank) {
  const TensorSpec& w = problem.input(weights);
  if (IsFloat(w.dtype) || w.rank() != rank || w.dim(-1) % kFp8Block != 0) {
    return BadInput(problem, weights,
                    StrCat("e4m3 ", rank == 2 ? "[N,K]" : "[G,N,K]",
                           " with K a multiple of 128, as f32 scales mean block-scaled FP8"));
  }
  Shape blocks = w.shape;
  for (const int axis : {rank - 2, rank - 1}) blocks[axis] = CeilDiv(blocks[axis], kFp8Block);
  KS_RETURN_IF_ERROR(ExpectShape(problem, scales, blocks, "[...,ceil(N/128),K/128]"));
  return w.shape;
}

Result<Shape> Mxfp4Shape(const Problem& problem, int weights, int scales, int rank) {
  const TensorSpec& w = problem.input(weights);
  if (w.dtype != DType::kU8 || w.rank() != rank + 1 || w.dim(-1) != kMxfp4Block / 2) {
    return BadInput(problem, weights,
                    StrCat("u8 ", rank == 2 ? "[N,K/32,16]" : "[G,N,K/32,16]",
                           ", as 8-bit scales mean MXFP4 here"));
  }
  Shape shape(w.shape.begin(), w.shape.end() - 1);
  KS_RETURN_IF_ERROR(ExpectShape(problem, scales, shape, "[...,N,K/32]"));
  shape.back() *= kMxfp4Block;
  return shape;
}

}  // namespace

std::vector<DType> WeightDTypes() {
  return {DType::kF32, DType::kF16, DType::kBF16, DType::kE4M3, DType::kU8};
}

std::vector<DType> ScaleDTypes() { return {DType::kF32, DType::kE8M0, DType::kU8}; }

AttrDef PrecisionAttr() {
  return {"precision",
          AttrType::kString,
          "exact",
          "With block-scaled FP8 weights, fp8 also quantises each 128 activations of a row.",
          {"exact", "fp8"}};
}

Format FormatOf(const Problem& problem, int scales) {
  return problem.input(scales).dtype == DType::kF32 ? Format::kFp8 : Format::kMxfp4;
}

bool HasFp8(const Problem& problem, int scales) {
  return problem.has_input(scales) && FormatOf(problem, scales) == Format::kFp8;
}

bool RoundsActivations(const Problem& problem) { return problem.GetString("precision") == "fp8"; }

Status CheckPrecision(const Problem& problem, int scales) {
  if (!RoundsActivations(problem) || HasFp8(problem, scales)) return {};
  return InvalidArgument("attribute 'precision' is 'fp8', which needs block-scaled FP8 weights, ",
                         "with an f32 '", problem.op->inputs[scales].name, "'");
}

Result<Problem> Dequantized(Problem problem, int weights, int scales, int rank) {
  const std::string& name = problem.op->inputs[weights].name;
  if (!problem.has_input(scales)) {
    if (IsFloat(problem.input(weights).dtype)) return problem;
    return InvalidArgument("input '", problem.op->inputs[scales].name, "' is missing; '", name,
                           "' is ", problem.input(weights), " and needs its scales");
  }
  const auto shape_of = HasFp8(problem, scales) ? Fp8Shape : Mxfp4Shape;
  KS_ASSIGN_OR_RETURN(const Shape shape, shape_of(problem, weights, scales, rank));
  const TensorSpec floating = {problem.input(0).dtype, shape};
  KS_RETURN_IF_ERROR(floating.Validate().WithContext(StrCat("the values of '", name, "'")));
  problem.inputs[weights] = floating;
  problem.inputs[scales].reset();
  return problem;
}

double StoredBytes(const Problem& problem, int weights, int scales) {
  const auto bytes = [&](int input) {
    return problem.has_input(input) ? static_cast<double>(problem.input(input).bytes()) : 0;
  };
  return bytes(weights) + bytes(scales);
}

}  // namespace kernelserve::quantized
