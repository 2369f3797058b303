#include "kernels/ops/embedding_backward/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::embedding_backward {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& d_out = problem.input(kDOut);
  if (d_out.rank() == 0) return BadInput(problem, kDOut, "the shape of ids, then D");
  KS_RETURN_IF_ERROR(ExpectShape(problem, kIds, Shape(d_out.shape.begin(), d_out.shape.end() - 1),
                                 "that of d_out without D"));
  if (!problem.has_attr("num_embeddings") || problem.GetInt("num_embeddings") < 0) {
    return InvalidArgument("attribute 'num_embeddings' must give the rows of the table, 0 or more");
  }
  const Params p = ParamsOf(problem);
  if (problem.has_attr("padding_idx") && !p.ids.Holds(p.padding_idx)) {
    return InvalidArgument("attribute 'padding_idx' is ", p.padding_idx, "; expected one of the ",
                           p.ids.limit, " rows of the table, from 0");
  }
  return Inferred{.outputs = {{p.out_dtype, {p.ids.limit, p.width}}},
                  .flops = static_cast<double>(d_out.elements())};
}

std::string DescribeBadId(const Problem& problem, const ErrorWord& word) {
  return StrCat("input 'ids' holds ", word.value, " at position ", word.position,
                "; expected one of the ", problem.GetInt("num_embeddings"),
                " rows of the table, from 0");
}

const bool kRegistered = RegisterOp({
    .name = "embedding_backward",
    .doc = "The gradient of embedding's table: each row is the sum of d_out over its tokens.",
    .inputs = {{"d_out", FloatDTypes(), "The gradient of out: the shape of ids, then D."},
               {"ids", IndexDTypes(), "Any shape; each below V."}},
    .outputs = {{"d_weight", "[V,D]. Zero in the rows that no id names."}},
    .attrs = {{"num_embeddings", AttrType::kInt, std::nullopt, "V. It is required."},
              {"padding_idx", AttrType::kInt, std::nullopt, "A row whose gradient is zero."},
              OutDTypeAttr()},
    .infer = Infer,
    .describe_error = DescribeBadId,
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& d_out = problem.input(kDOut);
  const TensorSpec& ids = problem.input(kIds);
  return {.ids = {ids.elements(), ids.dtype, problem.GetInt("num_embeddings")},
          .width = d_out.dim(-1),
          .padding_idx = problem.has_attr("padding_idx") ? problem.GetInt("padding_idx") : -1,
          .dtype = d_out.dtype,
          .out_dtype = problem.GetDType("out_dtype", d_out.dtype)};
}

}  // namespace kernelserve::embedding_backward
