#include <cmath>
#include <string>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/rng.h"
#include "kernels/lib/mxfp8/testing/inputs.h"
#include "kernels/ops/gemm/reference.h"
#include "kernels/ops/moe/op.h"
#include "kernels/ops/mxfp8/reference.h"

namespace kernelserve::moe {
namespace {

using enum DType;

using gemm::Stored;

// One expert's matrix in input `weights`, times a vector.
std::vector<double> Project(const ReferenceRequest& request, int weights, int scale, int64_t expert,
                            const std::vector<double>& vector) {
  const int64_t rows = request.problem.input(weights).dim(1);
  std::vector<double> projected(rows);
  for (int64_t i = 0; i < rows; ++i) {
    const std::vector<double> w = mxfp8::ReadRow(request, weights, scale, rows, expert * rows + i);
    projected[i] =
        Stored(request, gemm::Dot(request.arithmetic, vector, [&](int64_t l) { return w[l]; }));
  }
  return projected;
}

std::vector<double> RunExpert(const ReferenceRequest& request, int64_t expert,
                              const std::vector<double>& x) {
  const std::vector<double> gate_up = Project(request, kGateUp, kGateUpScale, expert, x);
  std::vector<double> activations(gate_up.size() / 2);
  for (size_t i = 0; i < activations.size(); ++i) {
    const double gate = Stored(request, gate_up[i] / (1 + std::exp(-gate_up[i])));
    activations[i] = Stored(request, gate * gate_up[activations.size() + i]);
  }
  return Project(request, kDown, kDownScale, expert, activations);
}

void ComputeToken(const ReferenceRequest& request, int64_t token, std::span<double> out) {
  const int64_t choices = request.problem.input(kIds).dim(1);
  std::vector<double> x(out.size());
  for (int64_t l = 0; l < std::ssize(x); ++l) x[l] = request.Load(kX, token * std::ssize(x) + l);
  for (int64_t pair = token * choices; pair < (token + 1) * choices; ++pair) {
    const auto expert = static_cast<int64_t>(request.Load(kIds, pair));
    if (expert == -1) continue;
    const std::vector<double> result = RunExpert(request, expert, x);
    for (size_t l = 0; l < out.size(); ++l) {
      out[l] += Stored(request, request.Load(kWeights, pair) * result[l]);
      if (request.arithmetic == Arithmetic::kPlain) out[l] = static_cast<float>(out[l]);
    }
  }
}

std::vector<double> Reference(const ReferenceRequest& request) {
  return ComputeRows(
      request, request.problem.output(0).dim(1),
      [&](int64_t token, std::span<double> out) { ComputeToken(request, token, out); });
}

struct Sizes {
  int64_t tokens = 37;
  int64_t choices = 2;
  int64_t experts = 5;
  int64_t hidden = 64;
  int64_t inner = 32;
};

// Appends a case and returns it, for adjustments. A token may choose one expert twice.
Case& Add(std::vector<Case>& cases, std::string_view name, DType dtype, const Sizes& sizes = {},
          Tier tier = Tier::kSmall) {
  const auto [tokens, choices, experts, hidden, inner] = sizes;
  const auto weights_over = [](int64_t size, uint64_t seed) {
    return Random({.scale = 1 / std::sqrt(static_cast<float>(size + 1)), .seed = seed});
  };
  const bool fused =
      dtype != kF32 && hidden % 8 == 0 && inner % 8 == 0 && tokens * choices * hidden * inner > 0;
  return cases.emplace_back(Case{
      .name = StrCat(name, "_", dtype),
      .inputs = {{"x", {dtype, {tokens, hidden}}},
                 {"w_gate_up", {dtype, {experts, 2 * inner, hidden}}, weights_over(hidden, 1)},
                 {"w_down", {dtype, {experts, hidden, inner}}, weights_over(inner, 2)},
                 {"ids", {kI32, {tokens, choices}}, Integers(3, 0, experts - 1)},
                 {"weights", {kF32, {tokens, choices}}, Random({Distribution::kUniform})}},
      .tier = tier,
      .must_run = fused ? std::vector<std::string>{"moe.sm90"} : std::vector<std::string>(),
  });
}

void Quantize(Case& test, std::initializer_list<Input> inputs, bool blocked) {
  test.name += StrCat("_", mxfp8::LayoutName(blocked));
  test.attrs["sf_layout"] = mxfp8::LayoutName(blocked);
  if (test.inputs[kX].spec.dtype != kBF16) test.must_run.clear();
  for (const Input input : inputs) {
    const CaseInput dense = test.inputs[input];
    test.inputs[input] = mxfp8::RandomElements(dense.name, dense.spec.shape, input);
    test.inputs.push_back(
        mxfp8::Scales(dense.name + "_scale", dense.spec.shape, blocked, Integers(input, 115, 118)));
  }
}

void AddShapes(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    Add(cases, "usual", dtype, {70, 4, 8, 136, 72});
    Add(cases, "odd", dtype, {41, 3, 7, 67, 45});
    for (const bool blocked : {false, true}) {
      Quantize(Add(cases, "mxfp8", dtype, {41, 3, 4, 160, 96}), {kGateUp, kDown}, blocked);
    }
  }
  Quantize(Add(cases, "mxfp8_down_only", kBF16), {kDown}, false);
  Add(cases, "one_token", kBF16, {1, 8, 32, 264, 72});
  Add(cases, "one_expert", kBF16, {600, 1, 1, 16, 8});
  Add(cases, "no_tokens", kBF16, {.tokens = 0});
  Add(cases, "no_choices", kBF16, {.choices = 0});
  Add(cases, "no_hidden", kBF16, {.hidden = 0});
  Add(cases, "no_inner", kBF16, {.inner = 0});
  Case& typed = Add(cases, "i64_ids_and_16_bit_weights", kBF16);
  typed.inputs[kIds].spec.dtype = kI64;
  typed.inputs[kWeights].spec.dtype = kF16;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Rng rng(seed);
    const Sizes sizes = {rng.Between(20, 60), rng.Between(1, 4), rng.Between(1, 9),
                         24 + rng.Size(60), 8 + rng.Size(40)};
    Add(cases, StrCat("random_", seed), rng.FloatDType(), sizes);
  }
}

void AddValues(std::vector<Case>& cases) {
  // Neither an idle expert's weights nor another token's values may leak.
  Case& poisoned = Add(cases, "nan_in_idle_experts_and_one_token", kBF16);
  poisoned.inputs[kX].fill = Except(Random({}), {{3 * 64, kNaN}});
  poisoned.inputs[kIds].fill = [](int64_t pair) { return 1 + pair % 3 / 2 * 2; };
  poisoned.inputs[kDown].fill = [normal = poisoned.inputs[kDown].fill](int64_t index) {
    return index / (int64_t{64} * 32) % 2 == 0 ? kNaN : normal(index);
  };
  const auto add_bad = [&](const char* name, double id, const char* error, int64_t hidden = 64) {
    Case& bad = Add(cases, name, kBF16, {.hidden = hidden});
    bad.inputs[kIds] = {"ids", {kI64, {37, 2}}, Except(Constant(1), {{21, id}})};
    bad.error = error;
  };
  add_bad("id_past_end", 5, "'ids' holds 5 at [10,1]; expected an expert from 0 to 4");
  add_bad("negative_id", -2, "holds -2");
  add_bad("id_wraps_to_minus_one", 0x1p32 - 1, "holds 4294967295");
  add_bad("id_wraps_i32", 0x1p32, "holds 4294967296");
  add_bad("bad_id_without_hidden", 5, "holds 5", 0);
}

// Every third token is padding, with NaN in x, and the others have some choices of -1. The weight
// of each such choice is NaN.
void MarkPadding(Case& test) {
  const int64_t hidden = test.inputs[kX].spec.dim(1);
  const int64_t choices = test.inputs[kIds].spec.dim(1);
  const Fill ids = [=, given = test.inputs[kIds].fill](int64_t pair) {
    return pair / choices % 3 == 0 || pair % 5 == 0 ? -1 : given(pair);
  };
  test.inputs[kIds].fill = ids;
  test.inputs[kX].fill = [=, normal = Random({})](int64_t index) {
    return index / hidden % 3 == 0 ? kNaN : normal(index);
  };
  test.inputs[kWeights].fill = [=, given = test.inputs[kWeights].fill](int64_t pair) {
    return ids(pair) < 0 ? kNaN : given(pair);
  };
}

void AddMinusOne(std::vector<Case>& cases) {
  const auto add = [&](const char* name, DType dtype, const Sizes& sizes,
                       Tier tier = Tier::kSmall) -> Case& {
    Case& test = Add(cases, StrCat("minus_one", name), dtype, sizes, tier);
    MarkPadding(test);
    return test;
  };
  for (const DType dtype : {kF32, kF16, kBF16}) {
    add("", dtype, {41, 3, 5, 72, 40});
    Quantize(add("_mxfp8", dtype, {41, 3, 4, 64, 32}), {kGateUp, kDown}, false);
  }
  add("_odd", kBF16, {41, 3, 5, 67, 45}).inputs[kIds].spec.dtype = kI64;
  add("_everywhere", kBF16, {}).inputs[kIds].fill = Constant(-1);
  Case& idle = add("_everywhere_mxfp8", kBF16, {});
  idle.inputs[kIds].fill = Constant(-1);
  Quantize(idle, {kGateUp, kDown}, false);
  add("_waves", kBF16, {3001, 8, 16, 520, 136}, Tier::kMedium).repeats = 20;
  Quantize(add("_waves_mxfp8", kBF16, {1001, 4, 16, 544, 160}, Tier::kMedium), {kGateUp, kDown},
           true);
}

// For kernels that fuse the steps, or dequantise inside their products.
void AddFused(std::vector<Case>& cases) {
  const auto add = [&](const char* name, const Sizes& sizes) -> Case& {
    return Add(cases, name, kBF16, sizes, Tier::kMedium);
  };
  add("repeated", {700, 4, 16, 64, 520}).repeats = 500;
  Quantize(add("gate_up_only", {41, 3, 4, 160, 72}), {kGateUp}, false);
  Case& decode = add("decode_mxfp8", {16, 8, 128, 544, 288});
  decode.repeats = 20;
  Quantize(decode, {kGateUp, kDown}, false);
  // Weights too small for bf16, in the second block of every third row, meet huge tokens there.
  Case& tiny = add("tiny_weights", {41, 3, 4, 64, 96});
  Quantize(tiny, {kGateUp, kDown}, false);
  tiny.inputs[kX].fill = [normal = Random({})](int64_t index) {
    return normal(index) * (index % 64 < 32 ? 1 : 0x1p114);
  };
  tiny.inputs[kGateUpScale].fill = [](int64_t block) {
    if (block % 2 == 0) return 117;
    return block / 2 % 3 == 0 ? 2 : 3;
  };
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  AddShapes(cases);
  AddValues(cases);
  AddMinusOne(cases);
  AddFused(cases);
  Add(cases, "prefill", kBF16, {3001, 8, 64, 520, 136}, Tier::kMedium).repeats = 20;
  Add(cases, "decode", kF16, {16, 8, 128, 520, 264}, Tier::kMedium).repeats = 20;
  Quantize(Add(cases, "prefill_mxfp8", kBF16, {1001, 4, 16, 544, 160}, Tier::kMedium),
           {kGateUp, kDown}, true);
  Add(cases, "many_experts", kBF16, {9000, 8, 66000, 16, 8}, Tier::kMedium);
  Add(cases, "vast_activations", kBF16, {131100, 8, 4, 2056, 8}, Tier::kLarge);
  return cases;
}

const bool kRegistered = RegisterSuite({"moe", Cases, Reference});

}  // namespace
}  // namespace kernelserve::moe
