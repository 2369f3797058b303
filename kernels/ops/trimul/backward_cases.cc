#include <array>

#include "kernels/lib/backward/testing/sublayers.h"
#include "kernels/lib/backward/testing/tape.h"
#include "kernels/lib/pairformer/schema.h"
#include "kernels/ops/trimul/testing/case_builder.h"

namespace kernelserve::trimul {
namespace {

using backward::Tape;
using enum DType;

std::vector<double> Gradient(const ReferenceRequest& request) {
  const Params p = ParamsOf(request.problem);
  Tape tape(request, pairformer::OptionsOf(request.problem).product);
  const auto linear = [&](Tape::Var x, int weight) { return tape.Linear(x, weight, weight + 1); };
  Tape::Var y = tape.LayerNorm(tape.Input(kX), kNormWeight);
  const auto side = [&](int projection, int gate) {
    Tape::Var logits = linear(y, gate);
    return tape.Masked(tape.Gate(linear(y, projection), logits), kMask);
  };
  Tape::Var a = side(kLeftProjWeight, kLeftGateWeight);
  Tape::Var b = side(kRightProjWeight, kRightGateWeight);
  Tape::Var normal = tape.LayerNorm(tape.Contract(a, b, p.n, p.incoming), kToOutNormWeight);
  Tape::Var logits = linear(y, kOutGateWeight);
  return tape.SublayerGradient(p.gate_after ? tape.Gate(linear(normal, kToOutWeight), logits)
                                            : linear(tape.Gate(normal, logits), kToOutWeight));
}

// The last two tokens of 6 are padding.
double Padding(int64_t pair) { return pair / 6 % 6 < 4 && pair % 6 < 4 ? 1 : 0; }

std::vector<Case> Cases() {
  std::vector<Case> cases;
  const auto add = [&](const Recipe& recipe) -> Case& {
    return cases.emplace_back(MakeCase(recipe));
  };
  for (const int form : {0, 1, 2, 3}) {
    Recipe r = {.name = "odd", .n = 9, .d = 11, .h = 21, .batch = 2, .mask = kBool};
    r.incoming = form % 2 == 1;
    r.gate_after = form / 2 == 1;
    r.biases = r.exact = true;
    r.residual = form % 3 == 0;
    // A pair with few terms has small sums, whose norm would make its error stand for all.
    r.fills[kMask] = [](int64_t pair) { return pair % 7 != 3 ? 1 : 0; };
    add(r);
    r = {"padded", 6, 16, 24, std::nullopt, kBF16, kF32, r.incoming, r.gate_after};
    r.fills[kMask] = Padding;
    add(r);
    r = {"model", 18, 128, 128, 2, form < 2 ? kF32 : kBF16, kF32, r.incoming, r.gate_after};
    r.tier = Tier::kMedium;
    add(r);
  }
  // Hopper's fused kernel: one tile, and then several for each of its blocks.
  for (const int form : {0, 1, 2, 3}) {
    const int64_t n = std::array{3, 24, 29, 16}[form];
    Recipe r = {"fused", n, 128, 128, form == 3 ? 3 : 1, form % 2 == 0 ? kF32 : kBF16, kF32};
    r.incoming = r.biases = form / 2 == 1;
    r.gate_after = true;
    r.residual = form > 0;
    r.tier = form == 0 ? Tier::kSmall : Tier::kMedium;
    r.fills[kMask] = [](int64_t pair) { return pair % 7 != 3 ? 1 : 0; };
    Case& test = add(r);
    test.must_run = {"trimul_backward.sm90"};
    if (form == 2) backward::AddDropout(test, {kF32, {1, n, 1, 1}});
    if (form == 3) backward::AddDropout(test, {kBF16, {3, 1, n, 128}});
  }
  backward::AddDropout(add({.name = "dropped", .n = 5, .d = 8, .h = 8, .batch = 2, .exact = true}),
                       {kF32, {2, 5, 1, 1}});
  Case& misfit = add({.name = "bad", .n = 2, .d = 8, .h = 8});
  backward::AddDropout(misfit, {kF32, {3, 1, 1}});
  misfit.error = "input 'dropout' is f32[3,1,1]";
  add({.name = "half", .n = 4, .d = 16, .h = 16, .dtype = kF16, .weight_dtype = kF16});
  add({.name = "factor",
       .n = 9,
       .d = 8,
       .h = 8,
       .mask = kF32,
       .exact = true,
       .fills = {{kMask, Random({})}}});
  add({.name = "sliced", .n = 17, .d = 8, .h = 8, .mask = kI32, .biases = true, .exact = true})
      .workspace_limit = 100'000;
  Case& unbiased = add({.name = "unbiased_norms", .n = 3, .d = 16, .h = 8, .gate_after = true});
  pairformer::Remove(unbiased, "norm.bias");
  pairformer::Remove(unbiased, "to_out_norm.bias");
  add({.name = "one", .n = 1, .d = 24, .h = 24});
  add({.name = "empty", .n = 0, .d = 8, .h = 8});
  add({.name = "empty", .n = 3, .d = 8, .h = 0, .gate_after = true, .biases = true});
  return backward::WithDOut(std::move(cases));
}

const bool kRegistered =
    RegisterSuite({.op = "trimul_backward", .cases = Cases, .reference = Gradient});

}  // namespace
}  // namespace kernelserve::trimul
