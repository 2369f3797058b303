// A bias beside the mask, and masks whose blocks a kernel may skip or need not read.
#include "kernels/ops/attention/cases.h"

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/harness/rng.h"
#include "kernels/lib/attention/testing/scenario.h"

namespace kernelserve::attention {
namespace {

using enum DType;
using enum KeyStorage;

Case& AddMasked(Cases& cases, const Scenario& s) {
  Case& test = cases.emplace_back(MakeCase(s));
  if (s.dtype != kF32 && s.storage != kPaged && !s.attrs.contains("softcap")) {
    test.must_run = {"attention.sm80_masked"};
  }
  return test;
}

Case& AddBiased(Cases& cases, Scenario s, const TensorSpec& bias, const Fill& fill = nullptr) {
  s.name = "bias_" + s.name;
  Case& test = AddMasked(cases, s);
  test.inputs.push_back({"bias", bias, fill});
  return test;
}

// Each block of 128 queries by 64 keys is hidden, shown or mixed, and differently in each plane.
MaskScenario BlockMask(DType dtype, const char* axes, int64_t queries, int64_t keys) {
  return {dtype, axes, [=](int64_t i) -> double {
            const int64_t kind =
                (i / keys / queries + i / keys % queries / 128 + i % keys / 64) % 4;
            const bool mixed = kind == 3;
            const bool hidden = mixed ? RandomBits(3, i) % 2 == 0 : kind != 0;
            if (!IsFloat(dtype)) return hidden ? 0 : 1;
            if (hidden) return -kInf;
            return mixed ? RandomValue({}, i) : 0;
          }};
}

void AddBiasShapes(Cases& cases) {
  // As in triangle attention: the rows of a batch entry share a bias, and each has its own padding.
  for (const DType dtype : {kF32, kF16, kBF16}) {
    Scenario s = {"runs", dtype, Ints(6, 10), Ints(6, 72), 2, 2, 32};
    s.mask = {kBool, "b11k"};
    s.attrs = {{"layout", "bhsd"}};
    AddBiased(cases, s, {dtype, {2, 2, 10, 72}});
  }
  Scenario s = {"shared", kBF16, {35, 35}, {77, 77}, 4, 2, 40};
  AddBiased(cases, s, {kF32, {1, 4, 35, 77}});
  s = {"own", kF16, {9, 9}, {67, 67}, 2, 1, 128, 72};
  s.mask = {kF32, "qk"};
  AddBiased(cases, s, {kF16, {2, 1, 9, 67}});
  s = {"of_keys", kBF16, {70}, {136}, 3, 1, 16};
  s.attrs = {{"causal", true}, {"window_left", 3}};
  AddBiased(cases, s, {kF32, {3, 1, 136}});
  s = {"of_queries", kF16, {5, 5}, {40, 40}, 2, 1, 8};
  s.mask = {kI64, "k"};
  AddBiased(cases, s, {kBF16, {5, 1}});
  AddBiased(cases, {"scalar", kBF16, {3}, {5}, 2, 1, 8}, {kF32, {}});
  AddBiased(cases, {"no_sequences"}, {kF32, {0, 1, 1, 1}});
  AddBiased(cases, {"no_keys", kBF16, {3, 3}, {0, 0}}, {kF32, {2, 2, 3, 0}});
}

void AddBiasOptions(Cases& cases) {
  const TensorSpec bias = {kBF16, {2, 2, 12, 80}};  // Longer than any sequence.
  const Scenario base = {"packed", kBF16, {9, 0, 1, 4}, {70, 5, 33}, 2, 1, 24, 24, true, kPacked};
  const auto with = [&](const char* name, const auto& change) -> Case& {
    Scenario s = base;
    s.name = name;
    s.kv_index = {2, 1, 0, 0};
    s.mask = {kBool, "b1qk"};
    change(s);
    return AddBiased(cases, s, bias);
  };
  const auto unchanged = [](Scenario& /*s*/) {};
  with("packed", unchanged);
  with("paged", [](Scenario& s) { s.storage = kPaged; });
  with("softcap", [](Scenario& s) { s.attrs = {{"softcap", 1.5}}; });
  Case& sinks = with("sinks", unchanged);
  sinks.inputs.push_back({"sinks", {kF32, {2}}});
  sinks.must_run = {};
  Case& latent = with("latent", [](Scenario& s) { s.mask.reset(); });
  std::erase_if(latent.inputs, [](const CaseInput& input) { return input.name == "v"; });
  latent.attrs["value_dim"] = 16;
  latent.must_run = {};

  const auto refused = [&](const char* name, const Shape& shape, const char* error) -> Case& {
    Case& test = with(name, [](Scenario& s) { s.mask.reset(); });
    InputOf(test, "bias").spec.shape = shape;
    test.error = error;
    test.must_run.clear();
    return test;
  };
  refused("bad_runs", {3, 2, 12, 80}, "where G divides the 4 sequences of q");
  refused("bad_heads", {2, 3, 12, 80}, "broadcasts to [G,Hq,Sq,Sk]");
  refused("bad_rank", {1, 2, 2, 12, 80}, "broadcasts to [G,Hq,Sq,Sk]");
  refused("few_queries", {8, 80}, "sequence 0 a length of 9; expected at most 8");
  refused("few_keys", {12, 69}, "sequence 0 a length of 70; expected at most 69");
  refused("mxfp8", {12, 80}, "'bias' does not go with a precision").attrs["precision"] = "mxfp8";
}

}  // namespace

void AddBiasCases(Cases& cases) {
  AddBiasShapes(cases);
  AddBiasOptions(cases);
  Scenario s = {"nan_under_mask", kBF16, {6}, {40}, 1, 1, 16};
  s.mask = {kBool, "k", [](int64_t key) { return key % 5 == 0 ? 0 : 1; }};
  AddBiased(cases, s, {kF32, {6, 40}}, [](int64_t i) { return i % 5 == 0 ? kNaN : 1; });
  for (const auto& [dtype, value] : HidingValues()) {
    s.name = StrCat("finite_", dtype, value);
    AddBiased(cases, s, {dtype, {6, 40}}, FiniteBias(40, value));
  }

  s = {"waves", kBF16, Ints(200, 390), Ints(200, 390), 4, 4, 32};
  s.mask = {kBool, "b11k", [](int64_t i) { return i % 390 < 300 + i / 390 % 90 ? 1 : 0; }};
  s.lse = false;
  s.tier = Tier::kMedium;
  AddBiased(cases, s, {kBF16, {2, 4, 390, 390}});
  s = {"past_2_31", kBF16, {47000}, {47000}, 1};
  s.attrs = {{"causal", true}, {"window_left", 300}};
  s.lse = false;
  s.tier = Tier::kLarge;
  AddBiased(cases, s, {kBF16, {47000, 47000}});
}

void AddBlockMaskCases(Cases& cases) {
  const auto add = [&](Scenario s, const MaskScenario& mask, const Attrs& attrs = {}) -> Case& {
    s.name = "mask_blocks_" + s.name;
    s.mask = mask;
    s.attrs = attrs;
    return AddMasked(cases, s);
  };
  add({"bool", kBF16, {140}, {330}, 1, 1, 16}, BlockMask(kBool, "qk", 140, 330));
  add({"bias", kF16, {3, 3}, {328, 328}, 2, 2, 64}, BlockMask(kF16, "bhqk", 3, 328));
  add({"group", kBF16, {50}, {200}, 3, 1, 8}, BlockMask(kU8, "hqk", 50, 200));
  add({"window", kBF16, {20, 9}, {400, 170}, 1, 1, 96, 96, true, kPacked},
      BlockMask(kF32, "b11k", 1, 400), {{"causal", true}, {"window_left", 250}});
  add({"cpu_tiles", kBF16, {260}, {600}, 1, 1, 8}, BlockMask(kBool, "k", 1, 600));
  // Padding on the left, on the right and throughout, past the steps that are classified at once.
  add({"padding", kF16, Ints(3, 1), Ints(3, 8400), 1, 1, 8},
      {kBool, "b11k", [](int64_t i) { return i >= 8100 && i < 8400 + 70 ? 1 : 0; }});
  // A block that a finite value fills is not hidden: the last row gives the mean of all values.
  for (const auto& [dtype, value] : HidingValues()) {
    add({StrCat("finite_", dtype, value), kBF16, {2, 2}, {192, 192}, 1, 1, 8},
        {dtype, "b11k", [hidden = value](int64_t i) { return i >= 64 && i < 128 ? 0 : hidden; }});
  }
  for (const int64_t dim : {32, 64, 128}) {
    Scenario s = {StrCat("waves_d", dim), kBF16, Ints(3, 1100), Ints(3, 1100), 16, 4, dim};
    s.lse = false;
    s.tier = Tier::kMedium;
    add(s, BlockMask(kBool, "b1qk", 1100, 1100));
  }
  // Tiles that start inside a block of the mask, under every kind of storage.
  for (uint64_t seed = 0; seed < 30; ++seed) {
    Rng rng(seed);
    Scenario s = RandomScenario(400 + seed);
    s.dtype = rng.Pick({kF16, kBF16});
    s.queries[0] = rng.Between(141, 500);
    s.keys[0] = rng.Between(301, 900);
    s.head_dim = rng.Pick({24, 64, 128, 256});
    s.value_dim.reset();
    s.tier = Tier::kMedium;
    const DType dtype = rng.Pick({kBool, kI64, kF32, s.dtype});
    add(s, BlockMask(dtype, rng.Pick({"bhqk", "qk"}), s.queries[0], s.keys[0]), s.attrs)
        .must_run = {"attention.sm90"};
  }
  AddMasked(cases, {"heads_of_32", kBF16, {140}, {200}, 1, 1, 32}).attrs = {{"causal", true}};
}

}  // namespace kernelserve::attention
