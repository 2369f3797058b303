#include "kernels/ops/trimul/op.h"

#include <limits>

#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/backward/schema.h"
#include "kernels/lib/out_dtype.h"

namespace kernelserve::trimul {
namespace {

Status CheckPairs(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  if (x.rank() < 3 || x.rank() > 4 || x.dim(-3) != x.dim(-2)) {
    return BadInput(problem, kX, "shape [B,N,N,D] or [N,N,D]");
  }
  const Shape pairs(x.shape.begin(), x.shape.end() - 1);
  return ExpectShape(problem, kMask, pairs, x.rank() == 4 ? "[B,N,N]" : "[N,N]");
}

struct Width {
  std::string_view name;
  int64_t size;
};

Status CheckVector(const Problem& problem, int input, Width width) {
  return ExpectShape(problem, input, {width.size}, StrCat("[", width.name, "]"));
}

Status CheckNorm(const Problem& problem, int weight, Width width) {
  KS_RETURN_IF_ERROR(CheckVector(problem, weight, width));
  return CheckVector(problem, weight + 1, width);
}

Status CheckLinear(const Problem& problem, int weight, Width out, Width in) {
  KS_RETURN_IF_ERROR(
      ExpectShape(problem, weight, {out.size, in.size}, StrCat("[", out.name, ",", in.name, "]")));
  return CheckVector(problem, weight + 1, out);
}

Status CheckWeights(const Problem& problem, const Params& p) {
  const Width d = {"D", p.d};
  const Width h = {"H", p.h};
  KS_RETURN_IF_ERROR(CheckNorm(problem, kNormWeight, d));
  for (const int weight : {kLeftProjWeight, kRightProjWeight, kLeftGateWeight, kRightGateWeight}) {
    KS_RETURN_IF_ERROR(CheckLinear(problem, weight, h, d));
  }
  if (const Status gate = CheckLinear(problem, kOutGateWeight, p.gate_after ? d : h, d);
      !gate.ok()) {
    return InvalidArgument(gate.message(), " with gate=", problem.GetString("gate"));
  }
  KS_RETURN_IF_ERROR(CheckNorm(problem, kToOutNormWeight, h));
  return CheckLinear(problem, kToOutWeight, d, h);
}

double Flops(const Params& p) {
  const auto n = static_cast<double>(p.n);
  const auto d = static_cast<double>(p.d);
  const auto h = static_cast<double>(p.h);
  const double per_pair = 5 * d * h + d * (p.gate_after ? d : h) + n * h;
  return 2 * static_cast<double>(p.batch) * n * n * per_pair;
}

Result<Inferred> Infer(const Problem& problem) {
  KS_RETURN_IF_ERROR(CheckPairs(problem));
  KS_RETURN_IF_ERROR(ExpectRank(problem, kLeftProjWeight, 2, "[H,D]"));
  const double eps = problem.GetFloat("eps");
  if (eps < 0 || eps > std::numeric_limits<float>::max()) {
    return InvalidArgument("attribute 'eps' is ", eps, "; expected 0 or more, within f32's range");
  }
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckWeights(problem, p));
  return Inferred{.outputs = {{p.out_dtype, problem.input(kX).shape}}, .flops = Flops(p)};
}

std::vector<InputDef> Inputs() {
  std::vector<InputDef> inputs = {
      {"x", FloatDTypes(), "The pair representation, [B,N,N,D] or [N,N,D]."},
      {"mask", MaskDTypes(), "[B,N,N] or [N,N]; multiplies both projections.", true}};
  const auto add_layer = [&](std::string_view name, std::string_view weight,
                             std::string_view bias) {
    inputs.push_back({StrCat(name, ".weight"), FloatDTypes(), StrCat(weight, ".")});
    inputs.push_back({StrCat(name, ".bias"), FloatDTypes(), StrCat(bias, "."), true});
  };
  add_layer("norm", "[D]", "[D]");
  for (const char* name : {"left_proj", "right_proj", "left_gate", "right_gate"}) {
    add_layer(name, "[H,D]", "[H]");
  }
  add_layer("out_gate", "[H,D], or [D,D] with gate=after_projection",
            "[H], or [D] with gate=after_projection");
  add_layer("to_out_norm", "[H]", "[H]");
  add_layer("to_out", "[D,H]", "[D]");
  return inputs;
}

const bool kRegistered = backward::RegisterDroppedSublayer({
    .name = "trimul",
    .doc = "AlphaFold's triangle multiplicative update of a pair representation.",
    .inputs = Inputs(),
    .outputs = {{"out", "Shaped like x."}},
    .attrs = {{"direction",
               AttrType::kString,
               "outgoing",
               "outgoing sums a[i,k]*b[j,k] over k; incoming sums a[k,i]*b[k,j].",
               {"outgoing", "incoming"}},
              {"gate",
               AttrType::kString,
               "before_projection",
               "Where the output gate stands relative to to_out. AlphaFold has it after.",
               {"before_projection", "after_projection"}},
              {"residual", AttrType::kBool, false, "Adds x to the result."},
              {"eps", AttrType::kFloat, 1e-5, "Added to the variance in both LayerNorms."},
              {"precision",
               AttrType::kString,
               "default",
               "default allows 16-bit intermediates; exact keeps f32 throughout.",
               {"default", "exact"}},
              OutDTypeAttr("The dtype of out; by default that of x.")},
    .infer = Infer,
    .rows = RowsBeforeLastAxes(3, {"x", "mask"}),
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  return {.batch = x.rank() == 4 ? x.dim(0) : 1,
          .n = x.dim(-2),
          .d = x.dim(-1),
          .h = problem.input(kLeftProjWeight).dim(0),
          .incoming = problem.GetString("direction") == "incoming",
          .gate_after = problem.GetString("gate") == "after_projection",
          .residual = problem.GetBool("residual"),
          .exact = problem.GetString("precision") == "exact",
          .eps = static_cast<float>(problem.GetFloat("eps")),
          .dtype = x.dtype,
          .out_dtype = problem.GetDType("out_dtype", x.dtype)};
}

}  // namespace kernelserve::trimul
