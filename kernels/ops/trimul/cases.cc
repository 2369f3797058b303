#include <array>
#include <cmath>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/ops/trimul/reference.h"
#include "kernels/ops/trimul/testing/case_builder.h"

namespace kernelserve::trimul {
namespace {

using enum DType;
using Cases = std::vector<Case>;

constexpr int64_t kMiB = 1 << 20;
constexpr std::array kFloats = {kF32, kBF16, kF16};

Case& Add(Cases& cases, const Recipe& recipe) { return cases.emplace_back(MakeCase(recipe)); }

// Small while the reference can afford every pair.
Recipe Tiered(Recipe r) {
  const int64_t work = r.batch.value_or(1) * r.n * r.n * r.d * r.h;
  if (work > 40'000'000) r.tier = Tier::kMedium;
  return r;
}

// The n-th mixture of options. The four of 0 to 3 hold each direction with each gate.
Recipe Mixed(Recipe r, int n) {
  r.incoming = n % 2 == 1;
  r.gate_after = n / 2 % 2 == 1;
  r.dtype = kFloats.at(n % 3);
  r.biases = RandomBits(1, n) % 2 == 0;
  r.residual = RandomBits(2, n) % 2 == 0;
  if (RandomBits(3, n) % 2 == 0) r.mask = kF32;
  return Tiered(r);
}

Fill Cauchy() { return Random({.distribution = Distribution::kCauchy, .scale = 2, .seed = 7}); }

void AddShapes(Cases& cases) {
  int n = 0;
  for (int i = 0; i < 12; ++i) Add(cases, Mixed({.name = "form", .n = 19}, n++));
  for (const int64_t side : {0, 1, 7, 33, 64, 65, 130, 250}) {
    for (int i = 0; i < 2; ++i)
      Add(cases, Mixed({.name = "side", .n = side, .d = 64, .h = 64}, n++));
    Add(cases, Mixed({.name = "side", .n = side, .batch = 2}, n++));
  }
  for (const int64_t d : {64, 128, 256, 384, 768}) {
    for (const int64_t h : {64, 128, 256, 384}) {
      // Two apart, so that each pair of widths meets both gates.
      Add(cases, Mixed({.name = "widths", .n = 5, .d = d, .h = h}, n));
      Add(cases, Mixed({.name = "widths", .n = 67, .d = d, .h = h, .tier = Tier::kMedium}, n + 2));
      ++n;
    }
  }
  // Hopper has kernels of their own for a Pairformer's residual.
  for (const int64_t width : {64, 128, 256}) {
    for (const DType dtype : {kBF16, kF32}) {
      Recipe r = {.name = "block", .n = 67, .d = width, .h = width, .tier = Tier::kMedium};
      r.dtype = dtype;
      r.gate_after = r.residual = true;
      Add(cases, r);
    }
  }
  Add(cases, {.name = "rank3", .n = 21, .batch = std::nullopt, .mask = kBool});
  Add(cases, {.name = "no_batch", .n = 5, .batch = 0, .mask = kBool});
  Add(cases, Mixed({.name = "batch", .n = 9, .d = 64, .h = 64, .batch = 5}, 3));
  Add(cases, Mixed({.name = "batch", .n = 1, .d = 64, .h = 64, .batch = 300}, 4));
  Add(cases, {.name = "long_batch", .n = 2, .d = 5, .h = 3, .batch = 65'537, .mask = kU8});
  Add(cases,
      {.name = "long_batch", .n = 3, .d = 64, .h = 64, .batch = 1100, .tier = Tier::kMedium});
  Add(cases,
      {.name = "long_batch", .n = 1, .d = 64, .h = 64, .batch = 65'537, .tier = Tier::kMedium});
}

// These hold the kernels that keep f32 to the tighter tolerance.
void AddExact(Cases& cases) {
  struct Sizes {
    int64_t n, d, h;
  };
  int n = 0;
  for (const Sizes s : {Sizes{6, 1, 1},
                        {5, 0, 4},
                        {5, 4, 0},
                        {5, 3, 0},
                        {13, 7, 5},
                        {9, 131, 37},
                        {7, 33, 259},
                        {35, 20, 12},
                        {131, 6, 9},
                        {259, 5, 4},
                        {17, 128, 128}}) {
    Recipe r = Mixed({.name = "odd", .n = s.n, .d = s.d, .h = s.h, .batch = 1 + n % 2}, n);
    r.exact = true;
    r.attrs["out_dtype"] = "f32";
    Add(cases, r);
    ++n;
  }
  Add(cases, {.name = "odd", .n = 11, .d = 96, .h = 40, .dtype = kBF16, .biases = true});
  Add(cases, Tiered({.name = "cauchy", .n = 200, .exact = true, .fills = {{kX, Cauchy()}}}));
}

// precision=exact with every tensor in f32, as the kernel of split products needs it.
void AddSplit(Cases& cases) {
  int n = 0;
  const auto add = [&](Recipe r) -> Case& {
    r = Mixed(r, n++);
    r.name = "bf16_terms_" + r.name;
    r.dtype = kF32;
    r.exact = true;
    Case& test = Add(cases, r);
    test.must_run = {"trimul.sm80_split"};
    if (r.d % 8 == 0 && r.h % 8 == 0 && std::max(r.d, r.h) <= 128) {
      test.must_run.emplace_back("trimul.sm90_split");
    }
    return test;
  };
  for (int form = 0; form < 4; ++form) add({.name = "form", .n = 9, .d = 20, .h = 8, .batch = 2});
  add({.name = "wide", .n = 5, .d = 133, .h = 131});
  add({.name = "wide", .n = 4, .d = 132, .h = 136});
  add({.name = "wide", .n = 3, .d = 131, .h = 133});
  add({.name = "sliced", .n = 43, .d = 7, .h = 17}).workspace_limit = 368 << 10;
  add({.name = "huge",
       .n = 5,
       .d = 8,
       .h = 8,
       .fills = {{kLeftGateWeight, Random({.scale = 1e30F})}}});
  add({.name = "nan",
       .n = 5,
       .d = 8,
       .h = 8,
       .batch = 2,
       .fills = {{kX, Except(Random({}), {{59, kNaN}})}}});
  add({.name = "tiles", .n = 132, .d = 4, .h = 4, .tier = Tier::kMedium});
  for (int64_t i = 0; i < 8; ++i) {
    add({.name = "ragged",
         .n = 61 + 13 * i,
         .d = 128 - 16 * i,
         .h = 16 + 16 * i,
         .tier = Tier::kMedium})
        .workspace_limit = (i % 2 == 0 ? 64 : 8) * kMiB;
  }
  for (const Input weight : {kLeftGateWeight, kOutGateWeight, kToOutNormWeight, kToOutWeight}) {
    add({.name = "inf",
         .n = 20,
         .d = 16,
         .h = 16,
         .fills = {{weight, Except(Random({}), {{3, -kInf}})}},
         .tier = Tier::kMedium})
        .name += StrCat("_", int{weight});
  }
  add({.name = "waves", .n = 384, .batch = 2, .tier = Tier::kMedium}).repeats = 20;
  add({.name = "waves", .n = 301, .d = 384, .tier = Tier::kMedium}).workspace_limit = 64 * kMiB;
}

void AddMasks(Cases& cases) {
  const auto add = [&](const char* name, DType dtype, const Fill& fill, bool incoming) {
    Recipe r = {.name = name, .n = 23, .d = 64, .h = 64, .batch = 2, .mask = dtype};
    r.incoming = incoming;
    if (fill) r.fills[kMask] = fill;
    Add(cases, r);
  };
  for (const DType dtype : MaskDTypes()) add("binary", dtype, nullptr, SizeOf(dtype) % 4 == 0);
  for (const DType dtype : kFloats) {
    add("fractions", dtype, Random({Distribution::kUniform, 3, -1, 5}), dtype == kBF16);
  }
  add("whole_numbers", kI64, Integers(6, -2, 3), false);
  add("0_or_255", kU8, Random({.distribution = Distribution::kBinary, .scale = 255}), true);
  add("all_zero", kBool, Constant(0), false);
  add("padding", kBool, [](int64_t pair) { return pair % 23 < 17 && pair / 23 % 23 < 17; }, true);
}

void AddWeightForms(Cases& cases) {
  const Recipe base = {.n = 17, .d = 64, .h = 64, .biases = true};
  const auto add = [&](std::string name, DType dtype, DType weight_dtype) -> Case& {
    Recipe r = base;
    r.name = std::move(name);
    r.dtype = dtype;
    r.weight_dtype = weight_dtype;
    return Add(cases, r);
  };
  add("bf16_weights", kBF16, kBF16);
  add("f16_weights", kF16, kF16);
  int n = 0;
  for (CaseInput& input : add("mixed_weights", kF32, kF32).inputs) {
    input.spec.dtype = kFloats.at(n++ % 3);
  }
  std::erase_if(add("no_bias_at_all", kF32, kF32).inputs,
                [](const CaseInput& input) { return input.name.ends_with(".bias"); });
  std::erase_if(add("gate_biases_only", kF32, kF32).inputs, [](const CaseInput& input) {
    return input.name.ends_with(".bias") && !input.name.ends_with("gate.bias");
  });
  add("to_f32", kBF16, kF32).attrs = {{"out_dtype", "f32"}, {"residual", true}};
  add("to_bf16", kF32, kF32).attrs = {{"out_dtype", "bf16"}, {"residual", true}};
  add("to_f16", kBF16, kF32).attrs = {{"out_dtype", "f16"}};
  add("large_eps", kF32, kF32).attrs = {{"eps", 0.5}};
}

// torch.nn's own initialisation: uniform within 1/sqrt(inputs), and norms that change nothing.
Recipe WithPyTorchWeights(Recipe r) {
  for (const Input weight : {kLeftProjWeight, kRightProjWeight, kLeftGateWeight, kRightGateWeight,
                             kOutGateWeight, kToOutWeight}) {
    const float bound = 1 / std::sqrt(static_cast<float>(weight == kToOutWeight ? r.h : r.d));
    for (const auto input : {weight, static_cast<Input>(weight + 1)}) {
      r.fills[input] = Random({Distribution::kUniform, 2 * bound, -bound, input});
    }
  }
  r.fills[kNormWeight] = r.fills[kToOutNormWeight] = Constant(1);
  r.fills[kNormBias] = r.fills[kToOutNormBias] = Constant(0);
  return r;
}

void AddRanges(Cases& cases) {
  const Fill same_row = [](int64_t index) { return RandomValue({.seed = 3}, index % 128); };
  for (const int64_t n : {33, 250}) {
    // Every term of a sum is the same, so nothing cancels, and the sum is far beyond f16.
    Add(cases, Tiered({.name = "large_weights_identical_rows",
                       .n = n,
                       .projection_scale = 300,
                       .fills = {{kX, same_row}}}));
    // The variance of the sums is near eps.
    Add(cases, Tiered({.name = "tiny_weights", .n = n, .projection_scale = 0.02}));
    Add(cases, Tiered(WithPyTorchWeights({.name = "pytorch_weights", .n = n, .biases = true})));
  }
  Add(cases, {.name = "huge_weights", .n = 19, .projection_scale = 1e5});
  Add(cases, {.name = "zero_weights", .n = 19, .projection_scale = 0});
  // Weight decay leaves such channels. The squares of their weights underflow in f32.
  const Fill one_dead_row = [](int64_t index) {
    return RandomValue({.scale = index < 128 ? 1e-25F : 0.1F}, index);
  };
  Add(cases, {.name = "dead_channel",
              .n = 19,
              .fills = {{kLeftProjWeight, one_dead_row}, {kNormBias, Constant(0)}}});
  Add(cases, {.name = "tiny_weights_and_eps",
              .n = 19,
              .gate_after = true,
              .projection_scale = 1e-4,
              .attrs = {{"eps", 1e-15}}});
  Add(cases, {.name = "cauchy", .n = 19, .dtype = kBF16, .fills = {{kX, Cauchy()}}});
  Add(cases, {.name = "large_mean", .n = 19, .fills = {{kX, Random({.offset = 300})}}});
  Add(cases, {.name = "tiny_input", .n = 19, .fills = {{kX, Random({.scale = 3e-3F})}}});
  Add(cases, {.name = "constant_input", .n = 19, .fills = {{kX, Constant(2)}}});
}

// Inputs on which f16 intermediates alone give wrong results, and their harmless neighbours.
void AddBeyondF16(Cases& cases) {
  constexpr int64_t kN = 13;
  int n = 0;
  const auto add = [&](const std::string& name, const std::map<Input, Fill>& fills,
                       double scale = 1) {
    for (const int64_t width : {64, 128}) {
      Recipe r = Mixed({.name = name, .n = kN, .d = width, .h = width, .batch = 2}, n++);
      r.biases = fills.contains(kLeftGateBias) || fills.contains(kOutGateBias);
      r.mask = kF32;
      r.projection_scale = scale;
      r.fills = fills;
      Add(cases, r);
    }
  };
  const auto normal = [](float scale, uint64_t seed) {
    return Random({.scale = scale, .seed = seed});
  };
  const auto two_levels = [](double high, int64_t period) -> Fill {
    return [=](int64_t pair) { return pair / period % 2 == 0 ? 1 : high; };
  };
  for (const int exponent : {1, 2, 4, 7, 9}) {
    const double high = std::pow(10.0, exponent);
    add(StrCat("mask_batches_1e", exponent), {{kMask, two_levels(high, kN * kN)}},
        std::pow(0.1, exponent / 7));
  }
  add("mask_rows_1e4", {{kMask, two_levels(1e4, kN)}});
  for (const int logit : {5, 9, 13, 18, 30}) {
    add(StrCat("closed_gates_", logit), {{kLeftGateBias, Constant(-logit)}}, std::exp(logit / 2.0));
  }
  // The most closed that the fast sigmoid is used for.
  add("gates_at_the_limit", {{kLeftGateBias, Constant(-6.3)}, {kLeftGateWeight, normal(0.005F, 3)}},
      20);
  // Only x closes these: every pair is near one row, which every gate's weights oppose.
  const auto sign = [](int64_t index) { return index % 2 == 0 ? 1.0 : -1.0; };
  const Fill near_one_row = [=](int64_t i) { return sign(i) + RandomValue({.scale = 0.3F}, i); };
  add("gates_closed_by_x",
      {{kX, near_one_row},
       {kNormWeight, Constant(1)},
       {kNormBias, Constant(0)},
       {kLeftGateWeight, [=](int64_t i) { return -0.17 * sign(i); }}},
      1e4);
  // In each channel one side's gate is closed: by the biases, and then by x.
  add("gates_closed_in_turn",
      {{kLeftGateBias, [=](int64_t c) { return 11 * sign(c); }},
       {kRightGateBias, [=](int64_t c) { return -11 * sign(c); }}},
      100);
  const auto in_turn = [=](double size) -> Fill {
    return [=](int64_t i) { return size * sign(i) * sign(i / 128); };
  };
  for (const int size : {11, 20}) {
    add(StrCat("gates_closed_in_turn_by_x_", size),
        {{kX, near_one_row},
         {kNormWeight, Constant(1)},
         {kNormBias, Constant(0)},
         {kLeftGateWeight, in_turn(0.01 * size)},
         {kRightGateWeight, in_turn(-0.01 * size)}},
        size == 11 ? 1e2 : 1e5);
  }
  add("one_closed_channel_dominates", {{kLeftGateBias, [](int64_t c) { return c == 0 ? -11 : 0; }},
                                       {kLeftProjWeight, [](int64_t i) {
                                          return RandomValue({.scale = i < 64 ? 3e3F : 0.1F}, i);
                                        }}});
  add("equal_channels",
      {{kLeftProjWeight,
        [](int64_t i) {
          return RandomValue({.scale = 0.1F}, i % 64) + RandomValue({.scale = 1e-3F, .seed = 1}, i);
        }},
       {kRightProjWeight,
        [](int64_t i) { return RandomValue({.scale = 0.1F, .seed = 2}, i % 64); }},
       {kLeftGateWeight, Constant(0)},
       {kRightGateWeight, Constant(0)}});
  add("large_output_norm", {{kToOutNormWeight, normal(1e5F, 1)}, {kToOutWeight, normal(1e-6F, 2)}});
  add("large_to_out", {{kToOutNormWeight, normal(1e-6F, 1)},
                       {kToOutNormBias, Constant(0)},
                       {kToOutWeight, normal(1e5F, 2)}});
  add("large_gate_weights", {{kNormBias, Constant(0)}, {kRightGateWeight, normal(1e5F, 1)}});
  add("closed_output_gate", {{kOutGateBias, Constant(-14)}, {kToOutWeight, normal(1e4F, 2)}});
  // The same in slices, and on more pairs than a GPU has threads.
  Add(cases, {.name = "mask_rows_1e5_sliced",
              .n = 300,
              .mask = kF32,
              .fills = {{kMask, two_levels(1e5, 300)}},
              .tier = Tier::kMedium})
      .workspace_limit = 24 * kMiB;
  Add(cases, {.name = "mask_batches_1e4",
              .n = 250,
              .batch = 2,
              .mask = kF32,
              .fills = {{kMask, two_levels(1e4, 250 * 250)}},
              .tier = Tier::kMedium})
      .repeats = 20;
}

// The pair (2, 5) of the middle batch poisons one row and one column there, masked or not.
void AddNonFinite(Cases& cases) {
  constexpr int64_t kN = 11;
  constexpr int64_t kPair = (kN + 2) * kN + 5;
  for (int n = 0; n < 4; ++n) {
    Recipe r = Mixed({.name = n < 3 ? "nan" : "inf", .n = kN, .d = 64, .h = 64, .batch = 3}, n);
    r.mask = kBool;
    r.fills[kMask] = Except(Constant(1), {{kPair, n % 2}});
    r.fills[kX] = Except(Random({}), {{kPair * r.d + 9, n < 3 ? kNaN : kInf}});
    Add(cases, r);
  }
}

void AddSlices(Cases& cases) {
  for (int n = 0; n < 4; ++n) {
    Recipe r = Mixed({.name = "sliced", .n = 75, .d = 9, .h = 30, .batch = 2, .exact = true}, n);
    Add(cases, r).workspace_limit = kMiB * 3 / 2;
    Add(cases, Mixed({.name = "sliced", .n = 512 - n / 2 * 3}, n)).workspace_limit = 40 * kMiB;
  }
  Add(cases, {.name = "sliced_batch", .n = 20, .d = 9, .h = 30, .batch = 23, .mask = kBool})
      .workspace_limit = 2 * kMiB;
  Add(cases, Mixed({.name = "sliced_batch", .n = 128, .batch = 7}, 1)).workspace_limit = 40 * kMiB;
}

void AddRepeats(Cases& cases) {
  Add(cases, Mixed({.name = "repeats", .n = 3, .d = 64, .h = 64}, 0)).repeats = 500;
  Add(cases, Mixed({.name = "repeats", .n = 64, .batch = 12}, 0)).repeats = 500;
  Add(cases, Mixed({.name = "repeats", .n = 200, .d = 256}, 7)).repeats = 500;
}

// The shapes on which the GPU MODE task checks its entries.
void AddTask(Cases& cases) {
  struct Sizes {
    int64_t n, batch, d;
  };
  for (const Sizes s : {Sizes{32, 1, 128},
                        {64, 2, 256},
                        {128, 1, 768},
                        {256, 1, 128},
                        {768, 2, 128},
                        {1024, 1, 384},
                        {1024, 1, 768}}) {
    for (int n = 0; n < 4; ++n) {
      Recipe r = Tiered({.name = "task_normal", .n = s.n, .d = s.d, .batch = s.batch});
      if (s.n > 256) r.tier = Tier::kLarge;
      if (n % 2 == 1) r.mask = kF32;
      if (n >= 2) {
        r.name = "task_cauchy";
        r.fills[kX] = Cauchy();
      }
      Add(cases, r);
    }
  }
}

void AddLarge(Cases& cases) {
  Add(cases, {.name = "long_offsets", .n = 2944, .mask = kBool, .tier = Tier::kLarge});
  Add(cases,
      {.name = "sliced", .n = 4096, .dtype = kBF16, .gate_after = true, .tier = Tier::kLarge})
      .workspace_limit = 4096 * kMiB;
}

void AddErrors(Cases& cases) {
  const auto add = [&](const char* name, const char* error) -> Case& {
    Case& test = Add(cases, {.name = name, .n = 3, .d = 8, .h = 4, .mask = kBool});
    test.error = error;
    return test;
  };
  InputOf(add("not_square", "expected shape [B,N,N,D]"), "x").spec.shape = {1, 3, 4, 8};
  InputOf(add("bad_mask", "[B,N,N] = [1,3,3]"), "mask").spec.shape = {1, 3};
  InputOf(add("transposed_weight", "[D,H] = [8,4]"), "to_out.weight").spec.shape = {4, 8};
  add("other_gate", "[D,D] = [8,8] with gate=after").attrs["gate"] = "after_projection";
  add("negative_eps", "attribute 'eps' is -1").attrs["eps"] = -1.0;
  add("bad_direction", "outgoing, incoming").attrs["direction"] = "sideways";
}

Cases AllCases() {
  Cases cases;
  for (const auto add :
       {AddShapes, AddExact, AddSplit, AddMasks, AddWeightForms, AddRanges, AddBeyondF16,
        AddNonFinite, AddSlices, AddRepeats, AddTask, AddLarge, AddErrors}) {
    add(cases);
  }
  return cases;
}

std::optional<Tolerance> ToleranceOf(const Problem& problem) {
  const Params p = ParamsOf(problem);
  if (!p.exact) return Tolerance{2e-2, 2e-2};
  // Tight enough that a 16-bit intermediate fails, with room to round a 16-bit output.
  double rounding = 0;
  if (p.out_dtype != kF32) rounding = p.out_dtype == kF16 ? 0x1p-11 : 0x1p-8;
  return Tolerance{2e-4, 2e-4 + rounding};
}

const bool kRegistered = RegisterSuite({.op = "trimul",
                                        .cases = AllCases,
                                        .reference = Reference,
                                        .tolerance = ToleranceOf,
                                        .sample_rows = SamplePairs});

}  // namespace
}  // namespace kernelserve::trimul
