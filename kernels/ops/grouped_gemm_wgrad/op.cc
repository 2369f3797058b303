#include "kernels/ops/grouped_gemm_wgrad/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::wgrad {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectRank(problem, kX, 2, "[T,K]"));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kDOut, 2, "[T,N]"));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kSplitSizes, 1, "[G]"));
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, kDOut, kX));
  const TensorSpec& x = problem.input(kX);
  const int64_t n = problem.input(kDOut).dim(1);
  KS_RETURN_IF_ERROR(ExpectShape(problem, kDOut, {x.dim(0), n}, "[T,N]"));
  const int64_t groups = problem.input(kSplitSizes).dim(0);
  if (groups > grouped::kMaxGroups) {
    return BadInput(problem, kSplitSizes, StrCat("at most ", grouped::kMaxGroups, " experts"));
  }
  return Inferred{.outputs = {{problem.GetDType("out_dtype", x.dtype), {groups, n, x.dim(1)}}},
                  .flops = 2 * static_cast<double>(x.elements()) * static_cast<double>(n)};
}

const bool kRegistered = RegisterOp({
    .name = "grouped_gemm_wgrad",
    .doc = "The gradient of grouped_gemm's weights: d_out transposed times x, for each expert.",
    .inputs = {{"x", FloatDTypes(), "[T,K], with the rows in expert order."},
               {"d_out", FloatDTypes(), "[T,N]: the gradient of the product, in the dtype of x."},
               {"split_sizes", IndexDTypes(),
                "[G]: each expert's rows. They add up to at most T."}},
    .outputs = {{"out", "[G,N,K]. Zero for an expert without rows."}},
    .attrs = {OutDTypeAttr()},
    .infer = Infer,
    .describe_error = grouped::DescribeSplitError,
});

}  // namespace
}  // namespace kernelserve::wgrad
