#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <mutex>
#include <numeric>
#include <utility>

#include "kernels/harness/rng.h"
#include "kernels/ops/attention/reference.h"
#include "kernels/ops/attention/scenario.h"
#include "kernels/ops/attention_relatives/op.h"
#include "kernels/ops/attention_relatives/reference.h"

namespace kernelserve::relatives {
namespace {

using attention::InputOf;
using attention::MaskScenario;
using attention::Scenario;
using enum attention::KeyStorage;
using enum DType;
using Ints = std::vector<int64_t>;

// The cases of one operator, from scenarios of attention.
class Cases {
 public:
  explicit Cases(std::string op) : op_(std::move(op)) {}

  bool Is(std::string_view prefix) const { return op_.starts_with(prefix); }
  bool IsBackward() const { return op_.ends_with("_backward"); }
  std::vector<Case> Take() { return std::move(cases_); }

  Case& Add(Scenario s, const Attrs& attrs = {}, const std::vector<double>& targets = {}) {
    s.lse = false;
    s.attrs.insert(attrs.begin(), attrs.end());
    if (Is("hstu_attn")) {
      s.keys = s.queries;
      s.kv_heads = s.q_heads;
      s.storage = s.packed_q ? kPacked : kDense;
    }
    Case& test = cases_.emplace_back(MakeCase(s));
    if (Is("hstu_attn")) {
      std::erase_if(test.inputs, [](const CaseInput& in) { return in.name == "cu_seqlens_k"; });
    }
    if (!targets.empty()) {
      test.inputs.push_back(
          {"num_targets", {s.index_dtype, {std::ssize(targets)}}, Values(targets)});
    }
    if (IsBackward()) AddGradientInputs(s, test);
    if (HopperTakes(s)) test.must_run = {op_ + ".sm90"};
    return test;
  }

  // Packed sequences, with two query heads on one KV head.
  Case& Packed(std::string name, DType dtype, Ints queries, Ints keys, int64_t dim,
               const Attrs& attrs = {}, const std::vector<double>& targets = {}) {
    return Add({.name = std::move(name),
                .dtype = dtype,
                .queries = std::move(queries),
                .keys = std::move(keys),
                .head_dim = dim,
                .packed_q = true,
                .storage = kPacked},
               attrs, targets);
  }

 private:
  bool HopperTakes(const Scenario& s) const {
    const auto any = [](const Ints& lengths) {
      return std::reduce(lengths.begin(), lengths.end()) > 0;
    };
    if (s.dtype == kF32 || s.q_heads == 0 || !any(s.queries) || !any(s.keys)) return false;
    const auto fits = [&](int64_t dim) {
      return dim > 0 && (IsBackward() ? dim <= 128 && dim % 8 == 0 : dim <= 256);
    };
    return fits(s.head_dim) && fits(s.value_dim.value_or(s.head_dim)) && !s.mask &&
           s.kv_index.empty();
  }

  // attention_backward is a formula in `out` and `lse`, so any values test it, and these cost no
  // forward pass. Every eleventh query is marked as one that saw no key.
  void AddGradientInputs(const Scenario& s, Case& test) const {
    TensorSpec out = InputOf(test, "q").spec;
    out.shape.back() = s.value_dim.value_or(s.head_dim);
    test.inputs.push_back({"d_out", out});
    if (!Is("attention")) return;
    test.inputs.push_back({"out", out, Pooled({.scale = 0.5})});
    const int64_t longest = s.queries.empty() ? 0 : std::ranges::max(s.queries);
    const Shape lse =
        s.packed_q ? Shape{s.q_heads, out.dim(0)} : Shape{out.dim(0), s.q_heads, longest};
    test.inputs.push_back({"lse", {kF32, lse}, [](int64_t i) {
                             return i % 11 == 10 ? -kInf : 4 + RandomValue({.scale = 0.5}, i);
                           }});
  }

  std::string op_;
  std::vector<Case> cases_;
};

void AddShapes(Cases& cases) {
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
    if (input.spec.rank() != 3) continue;
    const int64_t token = input.spec.dim(1) * input.spec.dim(2);
    input.fill = [token](int64_t i) {
      return i / token >= 5 && i / token < 11 ? kNaN : RandomValue({}, i);
    };
    if (input.name == "q" || input.name == "d_out" || input.name == "out") input.fill = nullptr;
  }
  if (cases.Is("attention")) InputOf(poisoned, "lse").fill = Constant(2);
}

// Replaces the made-up `out` and `lse` by those of the forward pass, computed when first read.
void GiveForwardPass(Case& test) {
  Case forward = test;
  std::erase_if(forward.inputs, [](const CaseInput& in) {
    return in.name == "out" || in.name == "lse" || in.name == "d_out";
  });
  for (const char* result : {"out", "lse"}) {
    CaseInput& input = InputOf(test, result);
    const auto once = std::make_shared<std::once_flag>();
    const auto values = std::make_shared<std::vector<double>>();
    input.fill = [=, row_count = input.spec.elements() / RowLength(input.spec)](int64_t i) {
      std::call_once(*once, [&] {
        const HostTensors inputs = MakeInputs(forward);
        const HostCall call = *MakeCall("attention", ViewsOf(inputs), forward.attrs);
        Ints rows(row_count);
        std::iota(rows.begin(), rows.end(), 0);
        *values =
            attention::Reference({call.problem, call.inputs, Arithmetic::kExact, result, rows});
      });
      return (*values)[i];
    };
  }
}

// Softmaxes whose sum an f32 lse cannot hold beside their maximum.
void AddLargeScores(Cases& cases) {
  const bool attention = cases.Is("attention");
  const char* const scale = attention ? "scale" : "alpha";
  const auto add = [&](Scenario s, const auto& adjust) {
    if (!attention) s.attrs["num_softmax_heads"] = s.q_heads;
    Case& test = cases.Add(s);
    adjust(s, test);
    if (attention) GiveForwardPass(test);
  };
  const auto equal = [](const Scenario& /*s*/, Case& test) {
    attention::MakeScoresHugeAndEqual(test);
  };
  // Every third query has huge and equal scores, from a channel that is 0 in the other queries.
  const auto mixed = [](const Scenario& s, Case& test) {
    InputOf(test, "q").fill = [dim = s.head_dim](int64_t i) -> double {
      if (i / dim % 3 == 0) return i % dim == 0 ? -8192 : 0;
      return i % dim == 0 ? 0 : RandomValue({}, i);
    };
    InputOf(test, "k").fill = [dim = s.head_dim](int64_t i) -> double {
      return i % dim == 0 ? 4 : RandomValue({.seed = 1}, i);
    };
  };
  const Attrs causal = {{"causal", true}};
  for (const DType dtype : {kF32, kF16, kBF16}) {
    const int64_t dim = dtype == kF16 ? 128 : 56;
    add({.name = "large_one_hot", .dtype = dtype, .queries = {140}, .keys = {140}, .head_dim = dim},
        attention::MakeScoresOneHot);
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
        attention::MakeScoresOneHot);
    add({.name = "large_mixed",
         .dtype = dtype,
         .queries = {100},
         .keys = {150},
         .head_dim = dim,
         .attrs = causal},
        mixed);
    if (!attention) continue;
    add({.name = "large_equal_capped",
         .dtype = dtype,
         .queries = {20},
         .keys = {150},
         .head_dim = dim,
         .attrs = {{"softcap", dtype == kF32 ? 8192.0 : 1024.0}, {"window_left", 70}}},
        equal);
  }
  if (!attention) return;
  for (const auto& [dtype, value] : attention::HidingValues()) {
    add({.name = StrCat("large_bias", value),
         .dtype = dtype,
         .queries = {40},
         .keys = {150},
         .head_dim = 16,
         .mask = MaskScenario{dtype, "qk", attention::FiniteBias(150, value)}},
        [](const Scenario& /*s*/, Case& /*test*/) {});
  }
}

// Tokens after the last offset, with NaN in every input.
void AddPadding(Cases& cases) {
  const auto add = [&](Scenario s) {
    s.packed_q = true;
    s.storage = kPacked;
    if (cases.Is("hstu_cross")) s.attrs["num_softmax_heads"] = int64_t{1};
    for (CaseInput& input : cases.Add(s).inputs) {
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

void AddBig(Cases& cases) {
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

void AddErrors(Cases& cases) {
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
  if (!cases.Is("hstu_attn")) {
    InputOf(add("negative_key_offset", "cu_seqlens_k[1] is -5"), "cu_seqlens_k").fill =
        Values({0, -5, 13, 16});
  }
  if (!cases.Is("hstu")) return;
  for (const auto& [count, error] :
       {std::pair{-1.0, "num_targets[1] is -1"}, {10.0, "num_targets[1] is 10"}}) {
    cases.Packed(StrCat("targets_", count), kBF16, {4, 9}, {4, 9}, 8, {}, {0, count}).error = error;
  }
}

void AddAttentionOptions(Cases& cases) {
  const Attrs causal = {{"causal", true}};
  cases.Packed("causal_more_queries", kF32, {150, 9}, {70, 30}, 16, causal);
  cases.Packed("window", kF32, {140}, {200}, 8, {{"window_left", 20}, {"window_right", 3}});
  cases.Packed("softcap", kF32, {30}, {40}, 16, {{"softcap", 1.5}, {"scale", 0.5}});
  cases.Add({"top_left_bhsd", kF16, {40, 40}, {70, 70}, 4, 2, 16},
            {{"causal", true}, {"causal_align", "top_left"}, {"layout", "bhsd"}});
  for (const auto storage : {kPadded, kPackedPadded}) {
    Scenario shared = {storage == kPadded ? "shared_padded" : "shared_packed",
                       kF32,
                       {9, 9, 9, 9},
                       {70, 12, 0, 33}};
    shared.head_dim = 16;
    shared.storage = storage;
    shared.kv_index = {3, 0, 3, 2};
    cases.Add(shared, causal);
  }
  for (const DType mask : {kBool, kF32}) {
    Scenario masked = {StrCat("mask_", mask), kF32, {20, 20}, {70, 70}, 2, 1, 16};
    masked.mask = MaskScenario{mask};
    cases.Add(masked);
  }
  for (uint64_t seed = 0; seed < 40; ++seed) {
    Scenario random = attention::RandomScenario(seed);
    if (random.storage == kPaged) random.storage = kPadded;
    random.head_dim = random.head_dim % 41 + 1;
    // A few pairs would pass or fail by the luck of the plain computation's rounding.
    if (std::ranges::max(random.queries) <= 4) {
      random.q_heads *= 8;
      random.kv_heads *= 8;
    }
    random.tier = seed < 12 ? Tier::kSmall : Tier::kMedium;
    cases.Add(random);
  }
  Scenario bad = {"bad_kv_index", kBF16, {3, 3}, {5, 6}, 2, 1, 8, 8, false, kPadded};
  bad.kv_index = {1, 0};
  Case& index = cases.Add(bad);
  InputOf(index, "kv_index").fill = Values({1, 2});
  index.error = "kv_index[1] is 2";
  bad.name = "bad_lse";
  Case& lse = cases.Add(bad);
  InputOf(lse, "lse").spec.shape = {2, 3, 2};
  lse.error = "input 'lse' is f32[2,3,2]; expected f32[2,2,3]";
}

void AddHstuOptions(Cases& cases) {
  const Ints lengths = {150, 7, 3};
  const std::vector<double> targets = {70, 7, 0};
  const auto add = [&](const char* name, Attrs attrs, const std::vector<double>& counts) {
    attrs.insert({{"alpha", 0.4}, {"attn_scale", 0.1}});
    cases.Packed(name, kF32, lengths, {90, 20, 5}, 8, attrs, counts);
  };
  add("targets", {}, targets);
  if (cases.Is("hstu_attn")) {
    add("context", {{"contextual_len", 5}}, {});
    add("reach", {{"max_attn_len", 9}}, {});
    add("every_rule", {{"contextual_len", 5}, {"max_attn_len", 9}}, {4, 7, 1});
    add("long_context", {{"contextual_len", 70}, {"max_attn_len", 2}}, targets);
    return;
  }
  add("causal", {{"causal", true}}, {});
  add("targets_not_causal", {{"causal", false}}, targets);
  add("mixed_heads", {{"num_softmax_heads", 1}, {"causal", true}}, {});
  add("softmax_targets", {{"num_softmax_heads", 2}}, targets);
  cases.Add({"grouped_softmax", kBF16, {20}, {70}, 6, 3, 16}, {{"num_softmax_heads", 3}});
  cases.Packed("too_many_softmax_heads", kF32, {2}, {2}, 8, {{"num_softmax_heads", 3}}).error =
      "expected at most 2, the heads of q";
}

Attrs RandomHstuAttrs(const Cases& cases, const Scenario& s, Rng& rng) {
  Attrs attrs = {{"alpha", rng.Pick({0.125, 0.3, -0.2})}, {"attn_scale", rng.Pick({1.0, 0.01})}};
  if (cases.Is("hstu_attn")) {
    if (rng.OneIn(2)) attrs["contextual_len"] = rng.Between(1, rng.Pick({8, 200}));
    if (rng.OneIn(2)) attrs["max_attn_len"] = rng.Between(1, rng.Pick({8, 250}));
  } else {
    if (rng.OneIn(2)) attrs["causal"] = !rng.OneIn(4);
    if (rng.OneIn(2)) attrs["num_softmax_heads"] = rng.Between(1, s.q_heads);
  }
  return attrs;
}

// 16-bit calls of several tiles each way, with every option that the Hopper kernels take.
void AddTiled(Cases& cases, uint64_t seed) {
  Rng rng(seed);
  // Borrowed for its dtype of indices, its windows, its layout and its softcap.
  Scenario s = attention::RandomScenario(100 + seed);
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
  if (cases.Is("attention")) {
    cases.Add(s);
    return;
  }
  s.storage = s.packed_q ? kPacked : kDense;
  s.attrs = cases.Is("hstu") ? RandomHstuAttrs(cases, s, rng) : Attrs{{"scale", 0.2}};
  std::vector<double> targets;
  if (cases.Is("hstu") && rng.OneIn(2)) {
    for (const int64_t queries : s.queries) {
      targets.push_back(static_cast<double>(rng.Between(0, queries)));
    }
  }
  cases.Add(s, {}, targets);
}

void AddTiledEdges(Cases& cases) {
  for (uint64_t seed = 0; seed < 24; ++seed) AddTiled(cases, seed);
  const auto add = [&](Scenario s, const Attrs& attrs = {}) -> Case& {
    s.tier = Tier::kMedium;
    return cases.Add(s, attrs);
  };
  const Attrs causal =
      cases.Is("attention") || cases.Is("hstu_cross") ? Attrs{{"causal", true}} : Attrs();
  add({"tiled_dense_waves", kBF16, Ints(40, 300), Ints(40, 300), 4, 4, 72}, causal);
  if (!cases.IsBackward()) {
    add({"tiled_wide", kF16, {200}, {300}, 2, 1, 256});
    add({"tiled_unaligned", kBF16, {200}, {300}, 2, 1, 61, 35},
        cases.Is("hstu_cross") ? Attrs{{"num_softmax_heads", 1}} : Attrs());
  }
  if (cases.Is("attention")) return;
  // Every score is near `score`, where the activation is the small difference of 1 and a tanh.
  for (const double score : cases.Is("gdpa") ? std::array{-2.5, -3.5} : std::array{-4.0, -9.0}) {
    for (const DType dtype : {kF16, kBF16}) {
      Case& tail = add({StrCat("tiled_tail", score), dtype, {200}, {200}, 1, 1, 16},
                       {{cases.Is("gdpa") ? "scale" : "alpha", score / 16}});
      for (const char* name : {"q", "k"})
        InputOf(tail, name).fill = Random({.scale = 0.1, .offset = 1});
    }
  }
}

std::vector<Case> CasesOf(const std::string& op) {
  Cases cases(op);
  AddShapes(cases);
  if (cases.Is("attention")) AddAttentionOptions(cases);
  if (cases.Is("hstu")) AddHstuOptions(cases);
  if (cases.Is("gdpa")) cases.Packed("scaled", kF32, {40}, {70}, 16, {{"scale", 0.25}});
  if (cases.Is("attention") || cases.Is("hstu_cross")) AddLargeScores(cases);
  AddPadding(cases);
  AddErrors(cases);
  AddBig(cases);
  AddTiledEdges(cases);
  return cases.Take();
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return RegisterSuite({.op = op,
                        .cases = [op] { return CasesOf(op); },
                        .reference = reference::Compute,
                        .may_vary =
                            [](std::string_view kernel, std::string_view result) {
                              return kernel.ends_with(".sm90") && result == "dq";
                            }});
});

}  // namespace
}  // namespace kernelserve::relatives
