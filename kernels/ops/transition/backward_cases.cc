#include "kernels/lib/backward/testing/sublayers.h"
#include "kernels/lib/backward/testing/tape.h"
#include "kernels/ops/transition/op.h"

namespace kernelserve::transition {
namespace {

using backward::Tape;
using enum DType;

std::vector<double> Gradient(const ReferenceRequest& request) {
  Tape tape(request, ParamsOf(request.problem).product);
  Tape::Var y = tape.LayerNorm(tape.Input(kX), kNormWeight);
  Tape::Var logits = tape.Linear(y, kGateWeight);
  Tape::Var inner = tape.Gate(tape.Linear(y, kUpWeight), logits, /*silu=*/true);
  return tape.SublayerGradient(tape.Masked(tape.Linear(inner, kDownWeight), kMask));
}

std::vector<Case> Cases() {
  std::vector<Case> cases = backward::SmallCasesOf("transition");
  const auto add = [&](const TensorSpec& x, int64_t inner, const Attrs& attrs, Tier tier) -> Case& {
    Case& test = pairformer::StartCase(cases, "rows", pairformer::Activations("x", x), attrs, tier);
    pairformer::AddNorm(test, "norm", kF32, x.dim(-1));
    pairformer::AddLinear(test, "gate_proj", kF32, inner, x.dim(-1));
    pairformer::AddLinear(test, "up_proj", kF32, inner, x.dim(-1));
    pairformer::AddLinear(test, "down_proj", kF32, x.dim(-1), inner);
    if (x.dim(-1) == 128) test.must_run = {"transition_backward.sm90"};
    return test;
  };
  add({kBF16, {5, 128}}, 128, {}, Tier::kSmall);
  pairformer::AddMask(add({kF32, {701, 128}}, 256, {{"residual", true}}, Tier::kMedium),
                      {kF32, {701}}, Integers(1, 0, 1));
  // Enough rows for the weights' sums to be split, with some left over.
  add({kF32, {601, 8}}, 8, {{"precision", "exact"}}, Tier::kSmall);
  add({kBF16, {1, 23, 23, 128}}, 512, {{"residual", true}}, Tier::kMedium);
  add({kF32, {1, 20, 384}}, 768, {{"precision", "exact"}}, Tier::kMedium);
  return backward::WithDOut(std::move(cases));
}

const bool kRegistered =
    RegisterSuite({.op = "transition_backward", .cases = Cases, .reference = Gradient});

}  // namespace
}  // namespace kernelserve::transition
