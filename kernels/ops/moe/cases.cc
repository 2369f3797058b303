#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/rng.h"
#include "kernels/lib/mxfp8/testing/inputs.h"
#include "kernels/lib/quantized/testing/weights.h"
#include "kernels/ops/gemm/reference.h"
#include "kernels/ops/moe/op.h"
#include "kernels/ops/mxfp8/reference.h"

namespace kernelserve::moe {
namespace {

using enum DType;

using gemm::Stored;

// The inputs that make one linear layer of an expert.
struct Linear {
  Input weights;
  Input scale;
  std::optional<Input> bias = std::nullopt;
};

std::vector<double> Project(const ReferenceRequest& request, const Linear& linear, int64_t expert,
                            const std::vector<double>& vector) {
  const Problem& problem = request.problem;
  const TensorSpec& spec = problem.input(linear.weights);
  const bool shared = !linear.bias;
  const int64_t rows = spec.dim(shared ? 0 : 1);
  std::vector<double> projected(rows);
  if (problem.has_input(linear.scale) &&
      (shared || spec.rank() == 4 || problem.input(linear.scale).dtype == kF32)) {
    gemm::MultiplyQuantized(request, linear.weights, linear.scale, expert, vector, projected);
  } else {
    for (int64_t i = 0; i < rows; ++i) {
      const std::vector<double> w =
          mxfp8::ReadRow(request, linear.weights, linear.scale, rows, expert * rows + i);
      projected[i] = gemm::Dot(request.arithmetic, vector, [&](int64_t l) { return w[l]; });
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    projected[i] = Stored(request, projected[i]);
    if (!linear.bias || !problem.has_input(*linear.bias)) continue;
    projected[i] = Stored(request, projected[i] + request.Load(*linear.bias, expert * rows + i));
  }
  return projected;
}

std::vector<double> RunExpert(const ReferenceRequest& request, const Linear& first,
                              const Linear& second, int64_t expert, const std::vector<double>& x) {
  const Problem& problem = request.problem;
  const bool clamped = problem.GetString("activation") == "clamped_swiglu";
  const double limit = clamped ? problem.GetFloat("swiglu_limit") : kInf;
  const double alpha = clamped ? problem.GetFloat("swiglu_alpha") : 1;
  const std::vector<double> gate_up = Project(request, first, expert, x);
  std::vector<double> activations(gate_up.size() / 2);
  for (size_t i = 0; i < activations.size(); ++i) {
    const double gate = std::min(gate_up[i], limit);
    const double up = std::clamp(gate_up[activations.size() + i], -limit, limit);
    activations[i] = Stored(request, Stored(request, gate / (1 + std::exp(-alpha * gate))) *
                                         Stored(request, up + (clamped ? 1 : 0)));
  }
  return Project(request, second, expert, activations);
}

void ComputeToken(const ReferenceRequest& request, int64_t token, std::span<double> out) {
  const int64_t choices = request.problem.input(kIds).dim(1);
  std::vector<double> x(out.size());
  for (int64_t l = 0; l < std::ssize(x); ++l) x[l] = request.Load(kX, token * std::ssize(x) + l);
  if (request.problem.has_input(kSharedDown)) {
    std::ranges::copy(RunExpert(request, {kSharedGateUp, kSharedGateUpScale},
                                {kSharedDown, kSharedDownScale}, 0, x),
                      out.begin());
  }
  for (int64_t pair = token * choices; pair < (token + 1) * choices; ++pair) {
    const auto expert = static_cast<int64_t>(request.Load(kIds, pair));
    if (expert == -1) continue;
    const std::vector<double> result = RunExpert(request, {kGateUp, kGateUpScale, kGateUpBias},
                                                 {kDown, kDownScale, kDownBias}, expert, x);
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

// As gpt-oss's experts are, but with a limit that values reach.
Case& WithBiasesAndClamp(Case& test) {
  const TensorSpec down = test.inputs[kDown].spec;
  test.inputs.push_back({"gate_up_bias", {down.dtype, {down.dim(0), 2 * down.dim(2)}}});
  test.inputs.push_back({"down_bias", {down.dtype, {down.dim(0), down.dim(1)}}});
  test.attrs = {{"activation", "clamped_swiglu"}, {"swiglu_limit", 1.25}};
  test.must_run.clear();
  return test;
}

Case& WithSharedExpert(Case& test, int64_t inner) {
  const TensorSpec x = test.inputs[kX].spec;
  test.inputs.push_back(
      {"shared_gate_up", {x.dtype, {2 * inner, x.dim(1)}}, Random({.scale = 0.1F, .seed = 4})});
  test.inputs.push_back(
      {"shared_down", {x.dtype, {x.dim(1), inner}}, Random({.scale = 0.1F, .seed = 5})});
  test.must_run.clear();
  return test;
}

void AddOptions(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    MarkPadding(WithBiasesAndClamp(Add(cases, "biases", dtype, {13, 3, 5, 72, 40})));
    WithSharedExpert(Add(cases, "shared", dtype, {13}), 48);
  }
  WithSharedExpert(WithBiasesAndClamp(Add(cases, "odd_options", kBF16, {9, 3, 5, 35, 21})), 11);
  WithSharedExpert(Add(cases, "only_shared", kBF16, {.choices = 0}), 16);
  WithSharedExpert(Add(cases, "empty_shared", kBF16, {9}), 0);
  WithBiasesAndClamp(Add(cases, "gate_up_bias", kBF16, {9})).inputs.pop_back();
  Case& lone = WithSharedExpert(Add(cases, "half_a_shared_expert", kBF16), 8);
  lone.inputs.pop_back();
  lone.error = "needs both 'shared_gate_up' and 'shared_down'";
}

Case& InFormat(Case& test, const char* format) {
  for (const Input input : {kGateUp, kDown}) {
    quantized::QuantizeInput(test, std::string(test.inputs[input].name), format, 0.125F);
  }
  test.must_run.clear();
  return test;
}

void AddFormats(std::vector<Case>& cases) {
  const auto fp8 = [&](const char* name, DType dtype, const Sizes& sizes,
                       Tier tier = Tier::kSmall) -> Case& {
    Case& test = WithSharedExpert(Add(cases, name, dtype, sizes, tier), 128);
    for (const char* input : {"shared_gate_up", "shared_down"}) {
      quantized::QuantizeInput(test, input, "fp8", 0.125F);
    }
    return InFormat(test, "fp8");
  };
  for (const DType dtype : {kF32, kBF16}) {
    fp8("fp8", dtype, {3, 2, 3, 128, 128});
    InFormat(WithBiasesAndClamp(Add(cases, "mxfp4", dtype, {5, 2, 4, 96, 32})), "mxfp4");
  }
  fp8("fp8_activations", kBF16, {5, 2, 2, 128, 128}).attrs["precision"] = "fp8";
  MarkPadding(InFormat(Add(cases, "mxfp4_many_rows", kBF16, {30, 2, 2, 64, 32}), "mxfp4"));
  fp8("fp8_prefill", kBF16, {501, 4, 16, 512, 256}, Tier::kMedium).attrs["precision"] = "fp8";
  InFormat(
      WithBiasesAndClamp(Add(cases, "mxfp4_decode", kBF16, {16, 4, 32, 736, 736}, Tier::kMedium)),
      "mxfp4");
}

void AddFp8Activations(std::vector<Case>& cases) {
  const auto add = [&](const char* name, DType dtype, const Sizes& sizes) -> Case& {
    Case& test =
        InFormat(Add(cases, StrCat("fp8_activations_", name), dtype, sizes, Tier::kMedium), "fp8");
    test.attrs["precision"] = "fp8";
    test.must_run = {"moe.sm90_fp8"};
    return test;
  };
  add("waves", kBF16, {6001, 2, 16, 384, 256}).repeats = 20;
  add("decode", kF16, {33, 4, 32, 256, 128}).inputs.push_back({"down_bias", {kF16, {32, 256}}});
  MarkPadding(add("minus_one", kBF16, {700, 3, 5, 128, 256}));
  Case& bad = add("bad_id", kBF16, {70, 2, 4, 128, 128});
  bad.inputs[kIds].fill = Except(Constant(1), {{3, 4}});
  bad.error = "'ids' holds 4 at [1,1]";
}

void AddFewTokens(std::vector<Case>& cases) {
  const auto add = [&](const char* name, DType dtype, const Sizes& sizes,
                       Tier tier = Tier::kSmall) -> Case& {
    return Add(cases, StrCat("few_tokens_", name), dtype, sizes, tier);
  };
  const size_t first = cases.size();
  // Rows longer than a turn of the lanes, and more choices than a block has groups.
  add("long_hidden", kF16, {1, 2, 3, 528, 16});
  add("long_inner", kBF16, {2, 1, 2, 16, 528});
  WithSharedExpert(add("many_choices", kF16, {2, 11, 4, 16, 32}), 16).inputs[kIds].spec.dtype =
      kI64;
  WithSharedExpert(add("only_shared", kBF16, {3, 0, 2, 32, 16}), 48);
  MarkPadding(InFormat(WithBiasesAndClamp(add("mxfp4", kBF16, {4, 3, 4, 64, 32})), "mxfp4"));
  InFormat(WithSharedExpert(add("fp8", kBF16, {2, 1, 2, 128, 128}), 16), "fp8");
  Case& bad = add("bad_id", kBF16, {3, 2, 4, 16, 16});
  bad.inputs[kIds].fill = Except(Constant(1), {{3, 4}});
  bad.error = "'ids' holds 4 at [1,1]";
  add("qwen", kBF16, {2, 8, 8, 2048, 768}, Tier::kMedium).repeats = 20;
  for (Case& test : std::span(cases).subspan(first)) test.must_run.emplace_back("moe.gemv");
}

// For the kernel that groups each expert's pairs.
void AddGroups(std::vector<Case>& cases) {
  const auto add = [&](const char* name, DType dtype, const Sizes& sizes) -> Case& {
    return Add(cases, StrCat("groups_", name), dtype, sizes, Tier::kMedium);
  };
  const auto mxfp4 = [&](const char* name, const Sizes& sizes) -> Case& {
    return InFormat(WithBiasesAndClamp(add(name, kBF16, sizes)), "mxfp4");
  };
  const size_t first = cases.size();
  add("one_token", kBF16, {1, 8, 16, 1040, 400}).repeats = 20;
  MarkPadding(add("many_choices", kF16, {64, 32, 300, 48, 16}));
  add("one_expert", kBF16, {700, 1, 1, 80, 816});
  add("few_slots", kF16, {9, 2, 2, 16400, 16});
  WithBiasesAndClamp(add("biases", kF16, {23, 3, 5, 208, 112}));
  mxfp4("mxfp4_one_token", {1, 4, 4, 2880, 192}).repeats = 20;
  MarkPadding(mxfp4("mxfp4_long_rows", {19, 2, 2, 64, 3264}));
  mxfp4("mxfp4_full", {67, 4, 20, 320, 192}).repeats = 20;
  // The least scale meets huge tokens, a large one meets tiny tokens, and one is NaN.
  Case& scales = InFormat(add("mxfp4_scales", kBF16, {5, 1, 2, 64, 64}), "mxfp4");
  scales.inputs[kX].fill = [normal = Random({})](int64_t index) {
    return normal(index) * (index % 64 < 32 ? 0x1p120 : 0x1p-110);
  };
  InputOf(scales, "w_gate_up_scale").fill = [](int64_t block) { return block % 2 == 0 ? 0 : 232; };
  InputOf(scales, "w_down_scale").fill = Except(Constant(124), {{7, 255}});
  for (Case& test : std::span(cases).subspan(first)) {
    test.must_run.emplace_back("moe.sm90_few_tokens");
  }
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  AddShapes(cases);
  AddValues(cases);
  AddMinusOne(cases);
  AddFused(cases);
  AddOptions(cases);
  AddFormats(cases);
  AddFp8Activations(cases);
  AddFewTokens(cases);
  AddGroups(cases);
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
