#include <cmath>

#include "kernels/lib/pairformer/testing/case_parts.h"
#include "kernels/lib/pairformer/testing/reference.h"
#include "kernels/ops/transition/op.h"

namespace kernelserve::transition {
namespace {

using enum DType;
using pairformer::AddMask;
using pairformer::Doubles;

Doubles Reference(const ReferenceRequest& request) {
  const Params p = ParamsOf(request.problem);
  const pairformer::Layers layers(request, p.product);
  const Doubles gate = layers.Weight(kGateWeight);
  const Doubles up = layers.Weight(kUpWeight);
  const Doubles down = layers.Weight(kDownWeight);
  return ComputeRows(request, p.channels, [&](int64_t row, std::span<double> out) {
    const Doubles y = layers.Normal(kX, row, kNormWeight);
    const Doubles logits = layers.Linear(gate, y);
    Doubles inner = layers.Linear(up, y);
    for (int64_t i = 0; i < p.inner; ++i) {
      inner[i] = layers.Rounded(inner[i] * layers.Rounded(logits[i] / (1 + std::exp(-logits[i]))));
    }
    const Doubles update = layers.Linear(down, inner);
    const Doubles x = layers.Row(kX, row);
    const double mask = request.problem.has_input(kMask) ? request.Load(kMask, row) : 1;
    for (int64_t i = 0; i < p.channels; ++i) out[i] = update[i] * mask + (p.residual ? x[i] : 0);
  });
}

struct Recipe {
  TensorSpec x;
  int64_t inner = 0;
  Attrs attrs = {};
  DType weights = kF32;
  Tier tier = Tier::kSmall;
};

Case& Add(std::vector<Case>& cases, std::string_view name, const Recipe& r) {
  const int64_t channels = r.x.dim(-1);
  Case& test = pairformer::StartCase(cases, StrCat(name, "_f", r.inner),
                                     pairformer::Activations("x", r.x), r.attrs, r.tier);
  pairformer::AddNorm(test, "norm", r.weights, channels);
  pairformer::AddLinear(test, "gate_proj", r.weights, r.inner, channels);
  pairformer::AddLinear(test, "up_proj", r.weights, r.inner, channels);
  pairformer::AddLinear(test, "down_proj", r.weights, channels, r.inner);
  if (pairformer::FitsPairRows(r.x) && !r.attrs.contains("precision"))
    test.must_run = {"transition.sm90"};
  return test;
}

void AddSmall(std::vector<Case>& cases) {
  const Attrs residual = {{"residual", true}};
  for (const DType dtype : FloatDTypes()) {
    Add(cases, "plain", {{dtype, {2, 3, 3, 24}}, 40, {}, dtype});
    Add(cases, "odd", {{dtype, {17, 13}}, 19, {{"precision", "exact"}, {"residual", true}}});
    AddMask(Add(cases, "factor", {{dtype, {9, 64}}, 64, residual}), {dtype, {9}}, Random({}));
  }
  AddMask(Add(cases, "plain", {{kBF16, {3, 3, 128}}, 64}), {kBool, {3, 3}}, Integers(1, 0, 1));
  pairformer::Remove(Add(cases, "no_bias", {{kF32, {3, 256}}, 64, {{"eps", 0.5}}}), "norm.bias");
  Add(cases, "one_row", {{kBF16, {64}}, 128, residual, kF16});
  Add(cases, "empty", {{kBF16, {0, 64}}, 64});
  Add(cases, "nan_row", {{kBF16, {9, 64}}, 64}).inputs[kX].fill = Except(Random({}), {{130, kNaN}});
  Add(cases, "far_mean", {{kF32, {9, 64}}, 64}).inputs[kX].fill = Random({.offset = 1000});
  Case& sliced = Add(cases, "sliced", {{kF32, {301, 12}}, 20, residual});
  AddMask(sliced, {kI32, {301}}, Integers(1, 0, 1));
  sliced.workspace_limit = 30'000;

  Case& narrow = Add(cases, "bad_down", {{kF32, {2, 8}}, 16});
  InputOf(narrow, "down_proj.weight").spec.shape = {16, 8};
  narrow.error = "input 'down_proj.weight' is f32[16,8]; expected shape [C,F]";
  Case& masked = Add(cases, "bad", {{kF32, {2, 8}}, 16});
  AddMask(masked, {kF32, {2, 8}}, nullptr);
  masked.error = "input 'mask' is f32[2,8]";
}

void AddModels(std::vector<Case>& cases) {
  const Attrs residual = {{"residual", true}};
  for (const int64_t c : {64, 128, 256}) {
    for (const DType dtype : {kBF16, kF32}) {
      Add(cases, "pairs", {{dtype, {1, 259, 259, c}}, 4 * c, residual, dtype, Tier::kMedium});
      AddMask(Add(cases, "pairs", {{dtype, {2, 37, 37, c}}, 2 * c + 64, {}, kF32, Tier::kMedium}),
              {kF32, {2, 37, 37}}, Integers(1, 0, 1));
    }
  }
  Add(cases, "single", {{kF32, {1, 384, 384}}, 1536, residual, kF32, Tier::kMedium});
  Add(cases, "single",
      {{kF32, {1, 384, 384}}, 1536, {{"precision", "exact"}}, kF32, Tier::kMedium});
  Add(cases, "past_2_31", {{kBF16, {4100, 4100, 128}}, 512, residual, kF32, Tier::kLarge})
      .workspace_limit = int64_t{1} << 30;
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  AddSmall(cases);
  AddModels(cases);
  return cases;
}

const bool kRegistered =
    RegisterSuite({.op = "transition", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::transition
