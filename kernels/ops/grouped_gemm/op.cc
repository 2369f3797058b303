#include "kernels/ops/grouped_gemm/op.h"

#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"

namespace kernelserve::grouped_gemm {
namespace {

// N, from weights that are [G,N,K] or [G*N,K].
Result<int64_t> ColumnsOf(const Problem& problem, int w, int64_t groups, int64_t k) {
  const TensorSpec& spec = problem.input(w);
  if (spec.rank() == 3 && spec.dim(0) == groups && spec.dim(2) == k) return spec.dim(1);
  if (spec.rank() == 2 && spec.dim(1) == k && groups > 0 && spec.dim(0) % groups == 0) {
    return spec.dim(0) / groups;
  }
  return BadInput(problem, w,
                  StrCat("[G,N,K] or [G*N,K] with G = ", groups,
                         ", the length of 'split_sizes', and K = ", k, ", as in 'x'"));
}

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, kW, kX));
  KS_ASSIGN_OR_RETURN(const Params params, GroupedShapes(problem, kX, kW, kSplitSizes));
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
    .doc = "One product for all experts of a mixture: expert g's rows of x times w[g] transposed.",
    .inputs =
        {
            {"x", FloatDTypes(), "[T,K], with the rows in expert order."},
            {"w", FloatDTypes(), "[G,N,K] or [G*N,K], in the dtype of x."},
            {"split_sizes", IndexDTypes(), "[G]: each expert's rows. They add up to at most T."},
        },
    .outputs = {{"out", "[T,N]. Zero in any rows after the last expert's."}},
    .attrs = {NumSmsAttr(),
              {"out_dtype",
               AttrType::kDType,
               std::nullopt,
               "By default, the dtype of x.",
               {"f32", "f16", "bf16"}}},
    .infer = Infer,
    .describe_error = DescribeSplitError,
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  Params params = *GroupedShapes(problem, kX, kW, kSplitSizes);
  params.dtype = problem.input(kX).dtype;
  params.out_dtype = problem.output(0).dtype;
  return params;
}

Result<int> UsableSms(const Params& params, const DeviceInfo& device) {
  if (params.num_sms > device.processors) {
    return InvalidArgument("attribute 'num_sms' is ", params.num_sms, "; expected at most ",
                           device.processors, ", the multiprocessors of ", device.id);
  }
  return params.num_sms == 0 ? device.processors : static_cast<int>(params.num_sms);
}

Result<Params> GroupedShapes(const Problem& problem, int x, int w, int split_sizes) {
  KS_RETURN_IF_ERROR(ExpectRank(problem, x, 2, "[T,K]"));
  KS_RETURN_IF_ERROR(ExpectRank(problem, split_sizes, 1, "[G]"));
  Params params = {.groups = problem.input(split_sizes).dim(0),
                   .rows = problem.input(x).dim(0),
                   .k = problem.input(x).dim(1),
                   .index_dtype = problem.input(split_sizes).dtype};
  if (params.groups > kMaxGroups) {
    return BadInput(problem, split_sizes, StrCat("at most ", kMaxGroups, " experts"));
  }
  KS_ASSIGN_OR_RETURN(params.n, ColumnsOf(problem, w, params.groups, params.k));
  if (problem.has_attr("num_sms")) {
    params.num_sms = problem.GetInt("num_sms");
    if (params.num_sms < 1) {
      return InvalidArgument("attribute 'num_sms' is ", params.num_sms, "; expected 1 or more");
    }
  }
  return params;
}

AttrDef NumSmsAttr() {
  return {"num_sms", AttrType::kInt, std::nullopt,
          "The most multiprocessors of a GPU to occupy, from 1 to its count. By default, all."};
}

std::string DescribeSplitError(const Problem& problem, const ErrorWord& word) {
  const int64_t rows = problem.input(kX).dim(0);
  if (word.code == kBadSum) {
    return StrCat("input 'split_sizes' sums to ", word.value, "; expected at most ", rows,
                  ", the rows of 'x'");
  }
  return StrCat("input 'split_sizes' holds ", word.value, " at position ", word.position,
                "; expected a size from 0 to ", rows, ", the rows of 'x'");
}

}  // namespace kernelserve::grouped_gemm
