#include "kernels/lib/attention/testing/variant_cases.h"

#include <algorithm>
#include <numeric>

#include "kernels/core/registry.h"
#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/lib/attention/variant.h"

namespace kernelserve::attention {
namespace {

using enum KeyStorage;
using enum DType;

void AddShapes(VariantCases& cases) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    cases.Packed("ragged", dtype, {70, 0, 1, 19}, {33, 5, 131, 0}, 24);
  }
  cases.Add({"dense_odd", kF32, {21, 21}, {37, 37}, 3, 1, 13, 7});
  cases.Add({"wide_heads", kBF16, {9}, {11}, 1, 1, 264, 136});
  cases.Add({"widest_heads", kF16, {5}, {6}, 1, 1, 1024, 1024});
  cases.Add({"no_channels", kF32, {5}, {6}, 2, 2, 0, 8});
  cases.Add({"no_value_channels", kF32, {5}, {6}, 2, 2, 8, 0});
  cases.Add({"no_heads", kBF16, {5}, {6}, 0, 0, 8});
  cases.Packed("no_sequences", kBF16, {}, {}, 8);
  cases.Packed("no_queries", kBF16, {0, 0}, {3, 4}, 8);
  cases.Packed("no_keys", kBF16, {3, 4}, {0, 0}, 8);
  Case& poisoned = cases.Packed("nan_neighbour", kBF16, {5, 6, 7}, {5, 6, 7}, 8);
  for (CaseInput& input : poisoned.inputs) {
    if (input.name == "lse") input.fill = Constant(2);
    if (input.spec.rank() != 3) continue;
    const int64_t token = input.spec.dim(1) * input.spec.dim(2);
    input.fill = [token](int64_t i) {
      return i / token >= 5 && i / token < 11 ? kNaN : RandomValue({}, i);
    };
    if (input.name == "q" || input.name == "d_out" || input.name == "out") input.fill = nullptr;
  }
}

// Tokens after the last offset, with NaN in every input.
void AddPadding(VariantCases& cases, const Attrs& attrs) {
  const auto add = [&](Scenario s) {
    s.packed_q = true;
    s.storage = kPacked;
    for (CaseInput& input : cases.Add(s, attrs).inputs) {
      if (input.name != "d_out" && input.name != "out" && input.name != "lse") continue;
      const int64_t used = std::reduce(s.queries.begin(), s.queries.end());
      const int64_t step = input.name == "lse" ? 1 : input.spec.dim(1) * input.spec.dim(2);
      input.fill = [=, tokens = used + s.padding, clean = input.fill ? input.fill : Random({})](
                       int64_t i) { return i / step % tokens < used ? clean(i) : kNaN; };
    }
  };
  for (const DType dtype : {kF32, kBF16}) {
    add({.name = "padding",
         .dtype = dtype,
         .queries = {70, 0, 19},
         .keys = {33, 5, 70},
         .head_dim = 24,
         .value_dim = 8,
         .padding = 131});
  }
  add({.name = "padding_odd_heads",
       .queries = {21},
       .keys = {37},
       .q_heads = 3,
       .head_dim = 13,
       .padding = 3});
  add({.name = "padding_only", .queries = {0}, .keys = {0}, .head_dim = 8, .padding = 5});
  add({.name = "padding_no_sequences", .head_dim = 8, .padding = 5});
  add({.name = "padding_waves",
       .dtype = kF16,
       .queries = {200, 130},
       .keys = {150, 260},
       .head_dim = 128,
       .tier = Tier::kMedium,
       .padding = 40000});
}

void AddBig(VariantCases& cases) {
  cases.Packed("waves", kBF16, {700, 3, 1031, 260}, {900, 450, 1100, 64}, 128).tier = Tier::kMedium;
  cases.Packed("many_sequences", kF32, Ints(66000, 2), Ints(66000, 3), 4).tier = Tier::kMedium;
  Case& repeated = cases.Packed("repeats", kF16, Ints(150, 70), Ints(150, 40), 16);
  repeated.tier = Tier::kMedium;
  repeated.repeats = 500;
  cases.Add({.name = "past_2_31",
             .queries = Ints(16400, 32),
             .keys = Ints(16400, 4),
             .q_heads = 32,
             .kv_heads = 4,
             .head_dim = 128,
             .value_dim = 8,
             .tier = Tier::kLarge});
}

void AddErrors(VariantCases& cases) {
  const auto add = [&](const char* name, const char* error, const Attrs& attrs = {}) -> Case& {
    Case& test = cases.Packed(name, kBF16, {4, 9, 3}, {4, 9, 3}, 8, attrs);
    test.error = error;
    return test;
  };
  InputOf(add("falling_offset", "cu_seqlens_q[2] is 3"), "cu_seqlens_q").fill =
      Values({0, 4, 3, 16});
  InputOf(add("huge_offset", "cu_seqlens_q[1] is 1000000000"), "cu_seqlens_q").fill =
      Values({0, 1e9, 13, 16});
  add("too_long", "sequence 1 a length of 9", {{"max_seqlen_q", 8}});
  InputOf(add("mixed_dtypes", "expected dtype bf16"), "v").spec.dtype = kF16;
  if (!cases.self_attention()) {
    InputOf(add("negative_key_offset", "cu_seqlens_k[1] is -5"), "cu_seqlens_k").fill =
        Values({0, -5, 13, 16});
  }
}

void AddTiledShapes(VariantCases& cases, const CommonAttrs& attrs) {
  const auto add = [&](Scenario s, const Attrs& own = {}) {
    s.tier = Tier::kMedium;
    cases.Add(s, own);
  };
  add({"tiled_dense_waves", kBF16, Ints(40, 300), Ints(40, 300), 4, 4, 72}, attrs.causal);
  if (cases.backward()) return;
  add({"tiled_wide", kF16, {200}, {300}, 2, 1, 256});
  add({"tiled_unaligned", kBF16, {200}, {300}, 2, 1, 61, 35}, attrs.mixed_heads);
}

// Every third query has huge and equal scores, from a channel that is 0 in the other queries.
void MakeSomeScoresHuge(const Scenario& s, Case& test) {
  InputOf(test, "q").fill = [dim = s.head_dim](int64_t i) -> double {
    if (i / dim % 3 == 0) return i % dim == 0 ? -8192 : 0;
    return i % dim == 0 ? 0 : RandomValue({}, i);
  };
  InputOf(test, "k").fill = [dim = s.head_dim](int64_t i) -> double {
    return i % dim == 0 ? 4 : RandomValue({.seed = 1}, i);
  };
}

}  // namespace

VariantCases::VariantCases(const std::string& op, Complete complete)
    : op_(*Registry::Global().FindOp(op)), complete_(std::move(complete)) {}

Case& VariantCases::Add(Scenario s, const Attrs& attrs, const std::vector<double>& targets) {
  s.lse = false;
  s.attrs.insert(attrs.begin(), attrs.end());
  if (self_attention()) {
    s.keys = s.queries;
    s.kv_heads = s.q_heads;
    s.storage = s.packed_q ? kPacked : kDense;
  }
  Case& test = cases_.emplace_back(MakeCase(s));
  if (self_attention()) {
    std::erase_if(test.inputs, [](const CaseInput& in) { return in.name == "cu_seqlens_k"; });
  }
  if (!targets.empty()) {
    test.inputs.push_back({"num_targets", {s.index_dtype, {std::ssize(targets)}}, Values(targets)});
  }
  if (backward()) {
    TensorSpec out = InputOf(test, "q").spec;
    out.shape.back() = s.value_dim.value_or(s.head_dim);
    test.inputs.push_back({"d_out", out});
  }
  if (complete_) complete_(s, test);
  if (HopperTakes(s)) test.must_run = {op_->name + ".sm90"};
  return test;
}

Case& VariantCases::Packed(std::string name, DType dtype, Ints queries, Ints keys, int64_t dim,
                           const Attrs& attrs, const std::vector<double>& targets) {
  return Add({.name = std::move(name),
              .dtype = dtype,
              .queries = std::move(queries),
              .keys = std::move(keys),
              .head_dim = dim,
              .packed_q = true,
              .storage = kPacked},
             attrs, targets);
}

bool VariantCases::HopperTakes(const Scenario& s) const {
  const auto any = [](const Ints& lengths) {
    return std::reduce(lengths.begin(), lengths.end()) > 0;
  };
  if (!std::ranges::find(Variants(), op_->name, &VariantOp::name)->on_hopper) return false;
  if (s.dtype == kF32 || s.q_heads == 0 || !any(s.queries) || !any(s.keys)) return false;
  const int64_t widest = backward() && op_->name != "attention_backward" ? 128 : 256;
  const auto fits = [&](int64_t dim) {
    return dim > 0 && dim <= widest && (!backward() || dim % 8 == 0);
  };
  // A floating mask goes with neither a softcap nor d_mask, which a case may ask for later.
  return fits(s.head_dim) && fits(s.value_dim.value_or(s.head_dim)) &&
         !(s.mask && IsFloat(s.mask->dtype));
}

void AddCommonCases(VariantCases& cases, const CommonAttrs& attrs) {
  AddShapes(cases);
  AddPadding(cases, attrs.mixed_heads);
  AddErrors(cases);
  AddBig(cases);
  AddTiledShapes(cases, attrs);
}

void AddLargeScores(const char* scale, const std::function<void(Scenario, FillScores)>& add) {
  const Attrs causal = {{"causal", true}};
  for (const DType dtype : {kF32, kF16, kBF16}) {
    const int64_t dim = dtype == kF16 ? 128 : 56;
    add({.name = "large_one_hot", .dtype = dtype, .queries = {140}, .keys = {140}, .head_dim = dim},
        MakeScoresOneHot);
    add({.name = "large_one_hot_negative_scale",
         .dtype = dtype,
         .queries = {101, 3},
         .keys = {101, 3},
         .q_heads = 4,
         .kv_heads = 2,
         .head_dim = 184 - dim,
         .value_dim = 24,
         .packed_q = true,
         .storage = kPacked,
         .attrs = {{scale, -0.3}, {"causal", true}}},
        MakeScoresOneHot);
    add({.name = "large_mixed",
         .dtype = dtype,
         .queries = {100},
         .keys = {150},
         .head_dim = dim,
         .attrs = causal},
        MakeSomeScoresHuge);
  }
}

void AddActivationTail(VariantCases& cases, const char* scale, double score) {
  for (const DType dtype : {kF16, kBF16}) {
    Case& tail = cases.Add({StrCat("tiled_tail", score), dtype, {200}, {200}, 1, 1, 16},
                           {{scale, score / 16}});
    tail.tier = Tier::kMedium;
    InputOf(tail, "q").fill = InputOf(tail, "k").fill = Random({.scale = 0.1, .offset = 1});
  }
}

Scenario TiledScenario(uint64_t seed, Rng& rng) {
  // Borrowed for its dtype of indices, its windows, its layout and its softcap.
  Scenario s = RandomScenario(100 + seed);
  s.name = StrCat("tiled", seed);
  s.tier = Tier::kMedium;
  s.dtype = seed % 3 == 0 ? kF16 : kBF16;
  s.mask.reset();
  s.kv_index.clear();
  s.queries = {rng.Between(140, 330), rng.Between(0, 1), rng.Pick({64, 96, 128, 129})};
  s.keys = {rng.Between(140, 330), rng.Between(1, 140), rng.Pick({0, 127, 128, 129})};
  s.kv_heads = rng.Between(1, 2);
  s.q_heads = s.kv_heads * (s.kv_heads == 1 ? rng.Between(1, 3) : 1);
  s.head_dim = rng.Pick({8, 16, 64, 72, 128});
  s.value_dim = rng.OneIn(3) ? rng.Pick({8, 64, 120}) : s.head_dim;
  if (s.storage == kPaged) s.storage = kPadded;
  return s;
}

Scenario WithoutOptions(Scenario s) {
  s.storage = s.packed_q ? kPacked : kDense;
  s.attrs = {};
  return s;
}

bool IsAtomicGradient(std::string_view kernel, std::string_view result) {
  return kernel.ends_with(".sm90") && result == "dq";
}

}  // namespace kernelserve::attention
