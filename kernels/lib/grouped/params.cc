#include "kernels/lib/grouped/params.h"

#include "kernels/core/shape_checks.h"

namespace kernelserve::grouped {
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

}  // namespace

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
  const int64_t rows = problem.input(0).dim(0);
  if (word.code == kBadSum) {
    return StrCat("input 'split_sizes' sums to ", word.value, "; expected at most ", rows,
                  ", the rows of 'x'");
  }
  return StrCat("input 'split_sizes' holds ", word.value, " at position ", word.position,
                "; expected a size from 0 to ", rows, ", the rows of 'x'");
}

}  // namespace kernelserve::grouped
