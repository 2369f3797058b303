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
    r = {"model", 50, 128, 128, 2, form < 2 ? kF32 : kBF16, kF32, r.incoming, r.gate_after};
    r.tier = Tier::kMedium;
    add(r);
  }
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
