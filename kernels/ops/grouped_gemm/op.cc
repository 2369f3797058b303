#include "kernels/ops/grouped_gemm/op.h"

#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::grouped_gemm {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, kW, kX));
  KS_ASSIGN_OR_RETURN(const Params params, grouped::GroupedShapes(problem, kX, kW, kSplitSizes));
  const DType dtype = problem.input(kX).dtype;
  const DType out_dtype = problem.GetDType("out_dtype", dtype);
  const auto rows = static_cast<double>(params.rows);
  const auto n = static_cast<double>(params.n);
  const auto k = static_cast<double>(params.k);
  // An expert without rows is never read.
  const auto experts = static_cast<double>(std::min(params.groups, params.rows));
  return Inferred{
      .outputs = {{out_dtype, {params.rows, params.n}}},
      .flops = 2 * rows * n * k,
      .bytes = (rows + experts * n) * k * SizeOf(dtype) + rows * n * SizeOf(out_dtype),
  };
}

const bool kRegistered = RegisterOp({
    .name = "grouped_gemm",
    .doc = "One GEMM for all experts of a mixture: expert g's rows of x times w[g] transposed.",
    .inputs =
        {
            {"x", FloatDTypes(), "[T,K], with the rows in expert order."},
            {"w", FloatDTypes(), "[G,N,K] or [G*N,K], in the dtype of x."},
            {"split_sizes", IndexDTypes(), "[G]: each expert's rows. They add up to at most T."},
        },
    .outputs = {{"out", "[T,N]. Zero in any rows after the last expert's."}},
    .attrs = {grouped::NumSmsAttr(), OutDTypeAttr()},
    .infer = Infer,
    .describe_error = grouped::DescribeSplitError,
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  Params params = *grouped::GroupedShapes(problem, kX, kW, kSplitSizes);
  params.dtype = problem.input(kX).dtype;
  params.out_dtype = problem.output(0).dtype;
  return params;
}

}  // namespace kernelserve::grouped_gemm
