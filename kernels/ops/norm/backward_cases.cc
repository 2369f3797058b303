#include "kernels/lib/backward/testing/tape.h"
#include "kernels/lib/pairformer/testing/case_parts.h"

namespace kernelserve::reduction::norm {
namespace {

using backward::Tape;
using enum DType;

std::vector<double> Gradient(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const auto input = [&](const char* name) { return problem.op->InputIndex(name); };
  const Shape& shape = problem.input(0).shape;
  Tape tape(request, kF32);
  Tape::Var x = tape.Input(input("x"));
  Tape::Var given = tape.Input(input("weight"));
  int64_t width = given != nullptr ? std::ssize(given->value) : x->width;
  if (problem.has_attr("axis")) {
    const int64_t rank = std::ssize(shape);
    width = Product(std::span(shape).subspan((problem.GetInt("axis") + rank) % rank));
  }
  const std::vector<double> zeros(width);
  Tape::Node weight = {width, 1, given != nullptr ? given->value : std::vector(width, 1.0), zeros};
  Tape::Node bias = {width, 1, zeros, zeros};
  tape.Seed(tape.Norm(x, width, &weight, &bias, problem.op->name == "layer_norm_backward"),
            input("d_out"));
  tape.PlayBackwards();
  tape.Seed(x, input("d_sum"));
  if (request.result == "dx") return tape.Rows(x->gradient);
  return tape.Rows(request.result == "d_weight" ? weight.gradient : bias.gradient);
}

std::vector<Case> CasesWith(const std::vector<std::string>& outputs) {
  std::vector<Case> cases;
  const auto add = [&](const char* name, const TensorSpec& x, Tier tier = Tier::kSmall) -> Case& {
    Case& test = AddCase(
        cases, name,
        {pairformer::Activations("x", x), {"d_out", x}, {"weight", {x.dtype, {x.dim(-1)}}}});
    test.outputs = outputs;
    test.tier = tier;
    return test;
  };
  for (const DType dtype : FloatDTypes()) {
    add("rows", {dtype, {3, 37, 128}});
    Case& odd = add("odd", {dtype, {19, 77}});
    odd.inputs.push_back({"d_sum", odd.inputs[0].spec});
    add("model", {dtype, {50, 50, 128}}, Tier::kMedium);
    add("model", {dtype, {40, 4096}}, Tier::kMedium);
  }
  // Each of Hopper's blocks goes round its ring. A row is just over half of what a block holds.
  Case& ring = add("ring", {kF32, {410, 4104}}, Tier::kMedium);
  ring.inputs.push_back({"d_sum", ring.inputs[0].spec});
  add("ring", {kBF16, {34'000, 72}}, Tier::kMedium);  // The same, with many rows at a time.
  // A row in one thread, in several groups of lanes, in a whole block, and in two passes.
  for (const int64_t width : {13, 1000, 4104, 8203})
    add("width", {kF32, {width < 20 ? 700 : 5, width}});
  add("wide", {kBF16, {40, 20'000}}, Tier::kMedium);

  InputOf(add("f32_weight", {kBF16, {9, 64}}), "weight").spec.dtype = kF32;
  InputOf(add("f32_gradient", {kBF16, {9, 64}}), "d_out").spec.dtype = kF32;
  InputOf(add("two_axes", {kF32, {6, 5, 24}}), "weight").spec.shape = {5, 24};
  Case& bare = add("no_weight", {kF32, {6, 5, 24}});
  pairformer::Remove(bare, "weight");
  bare.attrs = {{"axis", -2}, {"eps", 0.5}};
  add("dx_alone", {kF16, {9, 64}}).outputs.clear();
  add("no_eps", {kF32, {9, 64}}).attrs["eps"] = 0.0;
  add("far_mean", {kBF16, {9, 64}}).inputs[0].fill = Random({.scale = 8, .offset = 1000});
  add("nan_row", {kBF16, {9, 64}}).inputs[0].fill = Except(Random({}), {{130, kNaN}});
  add("empty", {kF32, {0, 8}});
  add("empty", {kF32, {8, 0}});

  Case& wrong = add("bad_d_out", {kF32, {2, 8}});
  InputOf(wrong, "d_out").spec.shape = {8, 2};
  wrong.error = "input 'd_out' is f32[8,2]";
  return cases;
}

const bool kRegistered = RegisterSuite({.op = "layer_norm_backward",
                                        .cases = [] { return CasesWith({"d_weight", "d_bias"}); },
                                        .reference = Gradient}) &&
                         RegisterSuite({.op = "rms_norm_backward",
                                        .cases = [] { return CasesWith({"d_weight"}); },
                                        .reference = Gradient});

}  // namespace
}  // namespace kernelserve::reduction::norm
