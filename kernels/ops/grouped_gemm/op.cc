#include "kernels/ops/grouped_gemm/op.h"

#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::grouped_gemm {
namespace {

Result<Params> CheckedShapes(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const Problem floating, quantized::Dequantized(problem, kW, kWScale, 3));
  KS_RETURN_IF_ERROR(ExpectSameDType(floating, kW, kX));
  return grouped::GroupedShapes(floating, kX, kW, kSplitSizes);
}

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(quantized::CheckPrecision(problem, kWScale));
  KS_ASSIGN_OR_RETURN(const Params params, CheckedShapes(problem));
  const DType dtype = problem.input(kX).dtype;
  const DType out_dtype = problem.GetDType("out_dtype", dtype);
  const auto rows = static_cast<double>(params.rows);
  const auto n = static_cast<double>(params.n);
  const auto k = static_cast<double>(params.k);
  // An expert without rows is never read.
  const double used_share = std::min(1.0, rows / std::max(1.0, static_cast<double>(params.groups)));
  return Inferred{
      .outputs = {{out_dtype, {params.rows, params.n}}},
      .flops = 2 * rows * n * k,
      .bytes = used_share * quantized::StoredBytes(problem, kW, kWScale) +
               rows * k * SizeOf(dtype) + rows * n * SizeOf(out_dtype),
  };
}

const bool kRegistered = RegisterOp({
    .name = "grouped_gemm",
    .doc = "One GEMM for all experts of a mixture: expert g's rows of x times w[g] transposed.",
    .inputs =
        {
            {"x", FloatDTypes(), "[T,K], with the rows in expert order."},
            {"w", quantized::WeightDTypes(), "[G,N,K] or [G*N,K] in the dtype of x; or quantised."},
            {"split_sizes", IndexDTypes(), "[G]: each expert's rows. They add up to at most T."},
            {"w_scale", quantized::ScaleDTypes(), "The scales of a w in block-scaled FP8 or MXFP4.",
             true},
        },
    .outputs = {{"out", "[T,N]. Zero in any rows after the last expert's."}},
    .attrs = {grouped::NumSmsAttr(), OutDTypeAttr(), quantized::PrecisionAttr()},
    .infer = Infer,
    .describe_error = grouped::DescribeSplitError,
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  Params params = *CheckedShapes(problem);
  params.dtype = problem.input(kX).dtype;
  params.out_dtype = problem.output(0).dtype;
  return params;
}

quantized::Gemm QuantizedOf(const Problem& problem) {
  return {.shape = ParamsOf(problem),
          .format = quantized::FormatOf(problem, kWScale),
          .rounds_x = quantized::RoundsActivations(problem),
          .scales = kWScale,
          .split_sizes = kSplitSizes};
}

}  // namespace kernelserve::grouped_gemm
