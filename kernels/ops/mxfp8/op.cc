#include "kernels/ops/mxfp8/op.h"

#include <algorithm>
#include <span>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"

namespace kernelserve::mxfp8 {
namespace {

bool IsBlocked(const Problem& problem) { return problem.GetString("sf_layout") != "natural"; }

Status ExpectWholeBlocks(const Problem& problem, int input) {
  const TensorSpec& spec = problem.input(input);
  if (spec.rank() > 0 && spec.dim(-1) % kBlock == 0) return {};
  return BadInput(problem, input, "[...,K] with K a multiple of 32");
}

Result<Inferred> InferQuantize(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectWholeBlocks(problem, kX));
  const TensorSpec& x = problem.input(kX);
  const Layout layout = LayoutOf(problem, kX);
  Shape scales = x.shape;
  if (layout.blocked) {
    scales.resize(std::max(x.rank(), 2));
    scales[scales.size() - 2] = layout.scale_rows();
  }
  scales.back() = layout.scale_columns();
  return Inferred{.outputs = {{DType::kE4M3, x.shape}, {DType::kE8M0, scales}},
                  .flops = static_cast<double>(x.elements())};
}

Result<Inferred> InferDequantize(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectWholeBlocks(problem, kX));
  KS_RETURN_IF_ERROR(ExpectScales(problem, kX, kXScale, LayoutOf(problem, kX)));
  const TensorSpec& x = problem.input(kX);
  return Inferred{.outputs = {{problem.GetDType("out_dtype", DType::kBF16), x.shape}},
                  .flops = static_cast<double>(x.elements())};
}

Result<grouped::Params> ShapeOfGemm(const Problem& problem) {
  if (problem.inputs.size() > kSplitSizes) {
    return grouped::GroupedShapes(problem, kX, kW, kSplitSizes);
  }
  KS_RETURN_IF_ERROR(ExpectRank(problem, kX, 2, "[M,K]"));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kW, 2, "[N,K]"));
  const TensorSpec& a = problem.input(kX);
  const int64_t n = problem.input(kW).dim(0);
  KS_RETURN_IF_ERROR(ExpectShape(problem, kW, {n, a.dim(1)}, "[N,K]"));
  return grouped::Params{.groups = 1, .rows = a.dim(0), .n = n, .k = a.dim(1)};
}

Result<GemmParams> CheckedGemm(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(grouped::Params shape, ShapeOfGemm(problem));
  shape.dtype = problem.input(kX).dtype;
  shape.out_dtype = IsFloat(shape.dtype) ? shape.dtype : DType::kBF16;
  const GemmParams params = {.shape = shape,
                             .x = {1, shape.rows, shape.k, IsBlocked(problem)},
                             .w = {shape.groups, shape.n, shape.k, IsBlocked(problem)},
                             .x_is_quantized = !IsFloat(shape.dtype)};
  KS_RETURN_IF_ERROR(ExpectScales(problem, kX, kXScale, params.x));
  KS_RETURN_IF_ERROR(ExpectScales(problem, kW, kWScale, params.w));
  return params;
}

Result<Inferred> InferGemm(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const GemmParams params, CheckedGemm(problem));
  const grouped::Params& shape = params.shape;
  const auto rows = static_cast<double>(shape.rows);
  const auto n = static_cast<double>(shape.n);
  const auto k = static_cast<double>(shape.k);
  const auto experts = static_cast<double>(std::min(shape.groups, shape.rows));
  constexpr double kElementBytes = 1 + 1.0 / kBlock;
  const double x_bytes = params.x_is_quantized ? kElementBytes : SizeOf(shape.dtype);
  return Inferred{
      .outputs = {{shape.out_dtype, {shape.rows, shape.n}}},
      .flops = 2 * rows * n * k,
      .bytes =
          (rows * x_bytes + experts * n * kElementBytes) * k + rows * n * SizeOf(shape.out_dtype),
  };
}

// Blocked scales interleave the rows of a matrix.
RowRule RowsOfNaturalScales(std::vector<std::string> inputs) {
  return {std::move(inputs),
          [](const Problem& p) { return p.input(kX).rank() > 1 && !IsBlocked(p); },
          "the natural 'sf_layout', and an input of rank 2 or more"};
}

const bool kQuantizeRegistered = RegisterOp({
    .name = "quantize_mxfp8",
    .doc = "Rounds to E4M3 elements, with a power-of-two scale for each 32 along the last axis.",
    .inputs = {{"x", FloatDTypes(), "[...,K], with K a multiple of 32."}},
    .outputs = {{"out", "e4m3 [...,K]"}, {"scale", "e8m0 [...,K/32], padded if blocked."}},
    .attrs = {LayoutAttr(),
              {"rounding",
               AttrType::kString,
               "floor",
               "Of the scale: with floor the largest elements may saturate, with ceil none does.",
               {"floor", "ceil"}}},
    .infer = InferQuantize,
    .rows = RowsOfNaturalScales({"x"}),
});

const bool kDequantizeRegistered = RegisterOp({
    .name = "dequantize_mxfp8",
    .doc = "Multiplies E4M3 elements by their blocks' scales.",
    .inputs = {{"x", ElementDTypes(), "[...,K], with K a multiple of 32."},
               {"scale", ScaleDTypes(), "[...,K/32], or blocked bytes of any shape."}},
    .outputs = {{"out", "[...,K]"}},
    .attrs = {LayoutAttr(),
              {"out_dtype", AttrType::kDType, "bf16", "Of the output.", {"f32", "f16", "bf16"}}},
    .infer = InferDequantize,
    .rows = RowsOfNaturalScales({"x", "scale"}),
});

const bool kGemmRegistered = RegisterOp({
    .name = "mm_mxfp8",
    .doc = "a times b transposed, for MXFP8 operands.",
    .inputs = {{"a", ElementOrFloatDTypes(), "[M,K], with K a multiple of 32."},
               {"a_scale", ScaleDTypes(), "The scales of a, unless it is floating.", true},
               {"b", ElementDTypes(), "[N,K]"},
               {"b_scale", ScaleDTypes(), "The scales of b."}},
    .outputs = {{"out", "[M,N] of bf16, or of the dtype of a floating a."}},
    .attrs = {LayoutAttr()},
    .infer = InferGemm,
    .rows = RowsOfNaturalScales({"a", "a_scale"}),
});

const bool kGroupedRegistered = RegisterOp({
    .name = "grouped_gemm_mxfp8",
    .doc = "grouped_gemm for MXFP8 operands.",
    .inputs = {{"x", ElementOrFloatDTypes(), "[T,K] in expert order, with K a multiple of 32."},
               {"x_scale", ScaleDTypes(), "The scales of x, unless it is floating.", true},
               {"w", ElementDTypes(), "[G,N,K] or [G*N,K]"},
               {"w_scale", ScaleDTypes(), "The scales of w; if blocked, padded for each expert."},
               {"split_sizes", IndexDTypes(),
                "[G]: each expert's rows. They add up to at most T."}},
    .outputs = {{"out", "[T,N] of bf16, or of the dtype of a floating x."}},
    .attrs = {LayoutAttr(), grouped::NumSmsAttr()},
    .infer = InferGemm,
    .describe_error = grouped::DescribeSplitError,
});

}  // namespace

Layout LayoutOf(const Problem& problem, int input) {
  const TensorSpec& spec = problem.input(input);
  if (spec.rank() == 1) return {1, 1, spec.dim(0), IsBlocked(problem)};
  return {Product(std::span(spec.shape).first(spec.rank() - 2)), spec.dim(-2), spec.dim(-1),
          IsBlocked(problem)};
}

GemmParams GemmParamsOf(const Problem& problem) { return *CheckedGemm(problem); }

std::vector<DType> ElementDTypes() { return {DType::kE4M3, DType::kU8}; }

std::vector<DType> ElementOrFloatDTypes() {
  return {DType::kE4M3, DType::kU8, DType::kF32, DType::kF16, DType::kBF16};
}

std::vector<DType> ScaleDTypes() { return {DType::kE8M0, DType::kU8}; }

AttrDef LayoutAttr() {
  return {"sf_layout",
          AttrType::kString,
          "natural",
          "How MXFP8 scales lie: as [rows,K/32], or in cuBLAS's padded tiles of 128 x 4.",
          {"natural", "cublas_blocked"}};
}

Status ExpectScales(const Problem& problem, int elements, int scale, const Layout& layout) {
  const TensorSpec& values = problem.input(elements);
  const std::string& name = problem.op->inputs[scale].name;
  if (IsFloat(values.dtype)) {
    if (!problem.has_input(scale)) return {};
    return BadInput(problem, elements, StrCat("e4m3 or u8, as '", name, "' is given"));
  }
  if (!problem.has_input(scale)) {
    return InvalidArgument("input '", name, "' is missing; '", problem.op->inputs[elements].name,
                           "' is ", values, " and needs its scales");
  }
  KS_RETURN_IF_ERROR(ExpectWholeBlocks(problem, elements));
  const TensorSpec& scales = problem.input(scale);
  if (layout.blocked) {
    if (scales.elements() == layout.scale_bytes()) return {};
    return BadInput(problem, scale,
                    StrCat(layout.scale_bytes(), " bytes in the cublas_blocked layout: ",
                           layout.matrices, " x ", layout.scale_rows(), " padded rows x ",
                           layout.scale_columns(), " padded columns"));
  }
  // Leading axes may be joined or apart, as with [G*N,K] and [G,N,K].
  const int64_t columns = layout.scale_columns();
  if (scales.shape == Shape{layout.matrices * layout.rows, columns} ||
      scales.shape == Shape{layout.matrices, layout.rows, columns}) {
    return {};
  }
  Shape natural = values.shape;
  natural.back() = columns;
  return ExpectShape(problem, scale, natural, "[...,K/32]");
}

}  // namespace kernelserve::mxfp8
