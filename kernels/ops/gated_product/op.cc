#include "kernels/ops/gated_product/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/core/shape_checks.h"

namespace kernelserve::gated_product {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  TensorSpec out = problem.input(kX);
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, kUp, kX));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kUp, out.shape, "that of x"));
  if (!problem.has_input(kUp)) {
    if (out.rank() < 1 || out.dim(-1) % 2 != 0) return BadInput(problem, kX, "[...,2N]");
    out.shape.back() /= 2;
  }
  return Inferred{.outputs = {out}, .flops = 2 * static_cast<double>(out.elements())};
}

std::vector<std::string> ActivationNames() {
  std::vector<std::string> names = GateNames();
  std::erase(names, "none");
  return names;
}

const bool kRegistered = RegisterOp({
    .name = "gated_product",
    .doc = "out = activation(gate) * up, as in SwiGLU and GEGLU.",
    .inputs = {{"x", FloatDTypes(), "[...,2N], the gate's half first; with up, the gate [...,N]."},
               {"up", FloatDTypes(), "Like x.", true}},
    .outputs = {{"out", "[...,N]"}},
    .attrs = {{"activation", AttrType::kString, "silu", "gelu is the erf form.",
               ActivationNames()}},
    .infer = Infer,
    .rows = RowsBeforeLastAxes(1, {"x", "up"}),
});

}  // namespace

Params ParamsOf(const Problem& problem) {
  const TensorSpec& out = problem.output(0);
  const bool apart = problem.has_input(kUp);
  const int64_t n = apart ? out.elements() : out.dim(-1);
  return {.rows = n == 0 ? 0 : out.elements() / n,
          .n = n,
          .up_offset = apart ? 0 : n,
          .up = apart ? kUp : kX,
          .dtype = out.dtype,
          .gate = ParseGate(problem.GetString("activation"))};
}

}  // namespace kernelserve::gated_product
