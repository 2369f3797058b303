#include "kernels/lib/pairformer/schema.h"

#include "kernels/core/shape_checks.h"
#include "kernels/lib/eps.h"

namespace kernelserve::pairformer {

Options OptionsOf(const Problem& problem) {
  const DType dtype = problem.input(0).dtype;
  const DType narrow = dtype == DType::kF16 ? DType::kF16 : DType::kBF16;
  return {.dtype = dtype,
          .product = problem.GetString("precision") == "exact" ? DType::kF32 : narrow,
          .eps = static_cast<float>(problem.GetFloat("eps")),
          .residual = problem.has_attr("residual") && problem.GetBool("residual")};
}

std::vector<AttrDef> WithNormAttrs(std::vector<AttrDef> own) {
  own.push_back(EpsAttr(1e-5));
  own.push_back({"precision",
                 AttrType::kString,
                 "default",
                 "default multiplies in bf16, or in f16 for an f16 input; exact keeps f32 "
                 "throughout.",
                 {"default", "exact"}});
  return own;
}

AttrDef ResidualAttr() { return {"residual", AttrType::kBool, false, "Adds x to the result."}; }

Status ExpectPairs(const Problem& problem, int input) {
  const TensorSpec& x = problem.input(input);
  if (x.rank() >= 3 && x.rank() <= 4 && x.dim(-3) == x.dim(-2) && x.dim(-1) > 0) return {};
  return BadInput(problem, input, "shape [B,N,N,C] or [N,N,C], with C of 1 or more");
}

Status ExpectNorm(const Problem& problem, int weight, int x) {
  const Shape channels = {problem.input(x).dim(-1)};
  KS_RETURN_IF_ERROR(ExpectShape(problem, weight, channels, "[C]"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, weight + 1, channels, "[C]"));
  return ExpectNonNegativeF32(problem, "eps");
}

Status ExpectHeads(const Problem& problem, int q_weight, int64_t heads) {
  KS_RETURN_IF_ERROR(ExpectRank(problem, q_weight, 2, "[H*D,C]"));
  const int64_t width = problem.input(q_weight).dim(0);
  const int64_t channels = problem.input(0).dim(-1);
  if (heads == 0 || width == 0 || width % heads != 0 || width / heads > kMaxHeadSize) {
    return BadInput(
        problem, q_weight,
        StrCat("[H*D,C] with H = ", heads, ", the heads of ",
               Quote(problem.op->inputs[kBiasWeight].name), ", and D from 1 to ", kMaxHeadSize));
  }
  for (int input = q_weight; input < q_weight + 4; ++input) {
    KS_RETURN_IF_ERROR(ExpectShape(problem, input, {width, channels}, "[H*D,C]"));
  }
  return ExpectShape(problem, q_weight + 4, {channels, width}, "[C,H*D]");
}

}  // namespace kernelserve::pairformer
