// The calls that every attention kernel must get right. error_cases.cc has those it must refuse.
#include "kernels/ops/attention/cases.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/lib/attention/testing/scenario.h"
#include "kernels/ops/attention/reference.h"

namespace kernelserve::attention {
namespace {

using enum DType;
using enum KeyStorage;

// Names the tuned kernels that promise to take a scenario, so that a decline fails it.
Case& Add(Cases& cases, const Scenario& s) {
  Case& added = cases.emplace_back(MakeCase(s));
  const auto tiled_up_to = [&](int64_t limit) {
    const auto tiled = [&](int64_t dim) { return dim > 0 && dim <= limit && dim % 8 == 0; };
    return s.dtype != kF32 && tiled(s.head_dim) && tiled(s.value_dim.value_or(s.head_dim));
  };
  const bool copied = s.dtype != kF32 && s.head_dim <= 512 && s.storage != kPaged;
  if (s.name.starts_with("prefill") && (tiled_up_to(512) || copied)) {
    added.must_run = {"attention.sm90"};
  }
  if (s.name.starts_with("decode") && tiled_up_to(256)) added.must_run = {"attention.sm90_decode"};
  if (s.name.starts_with("token")) added.must_run = {"attention.sm90_token"};
  const auto [least, most] = std::minmax({s.head_dim, s.value_dim.value_or(s.head_dim)});
  const bool promised = s.name.starts_with("prefill") || s.name.starts_with("decode");
  if (promised && s.dtype != kF32 && least > 0 && most <= 256 && !tiled_up_to(256)) {
    added.must_run.emplace_back("attention.sm90_decode_unaligned");
    if (s.storage == kPaged) added.must_run.emplace_back("attention.sm90_unaligned");
  }
  return added;
}

Scenario Named(Scenario s, std::string_view suffix) {
  s.name = StrCat(s.name, "_", suffix);
  return s;
}

std::vector<Scenario> AttributeOptions(const Scenario& base) {
  const std::vector<std::pair<const char*, Attrs>> options = {
      {"plain", {}},
      {"bhsd", {{"layout", "bhsd"}}},
      {"scale", {{"scale", 0.5}}},
      {"negative_scale", {{"scale", -0.25}, {"causal", true}}},
      {"zero_scale", {{"scale", 0.0}, {"causal", true}}},
      {"causal", {{"causal", true}}},
      {"causal_top_left", {{"causal", true}, {"causal_align", "top_left"}}},
      {"window_left", {{"window_left", 70}}},
      {"window_right", {{"window_right", 9}, {"causal_align", "top_left"}}},
      {"window_both", {{"window_left", 33}, {"window_right", 17}}},
      {"window_of_one", {{"window_left", 0}, {"window_right", 0}}},
      {"window_causal", {{"window_left", 64}, {"window_right", 5}, {"causal", true}}},
      {"softcap", {{"softcap", 2.0}}},
  };
  std::vector<Scenario> scenarios;
  for (const auto& [name, attrs] : options) {
    scenarios.emplace_back(Named(base, name)).attrs = attrs;
  }
  return scenarios;
}

std::vector<Scenario> InputOptions(const Scenario& base) {
  std::vector<Scenario> scenarios;
  const auto add = [&](const char* name, KeyStorage storage = kDense) -> Scenario& {
    Scenario& s = scenarios.emplace_back(Named(base, name));
    s.storage = storage;
    return s;
  };
  add("bool_mask").mask = {kBool, "bhqk"};
  add("additive_mask").mask = {base.dtype, "qk"};
  add("kv_lens", kPadded);
  add("packed", kPacked).packed_q = true;
  add("packed_q").packed_q = true;
  add("packed_k", kPacked);
  add("packed_kv_lens", kPackedPadded).packed_q = true;
  add("paged", kPaged);
  add("paged_bhsd", kPaged).attrs = {{"layout", "bhsd"}};
  add("kv_index").kv_index = Ints(base.queries.size(), 1);
  for (const auto& [name, storage] :
       {std::pair{"all_padded", kPadded}, {"all_packed", kPacked}, {"all_paged", kPaged}}) {
    Scenario& all = add(name, storage);
    all.packed_q = storage != kPadded;
    all.kv_index = Ints(base.queries.size(), 0);
    all.kv_index[0] = 1;
    all.mask = {storage == kPacked ? kBool : kF32, "b1qk"};
    all.index_dtype = kI64;
    all.attrs = {{"layout", "bhsd"}, {"causal", true}, {"window_left", 100}, {"softcap", 5.0}};
  }
  return scenarios;
}

// Every option, on many queries and on few.
void AddOptions(Cases& cases) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    const int64_t head_dim = dtype == kF16 ? 128 : 64;
    const Scenario prefill = {"prefill", dtype, {133, 50}, {201, 77}, 2, 1, head_dim};
    const Scenario decode = {"decode", dtype, {3, 1, 2}, {530, 77, 1}, 8, 2, 192 - head_dim};
    for (const Scenario& base : {prefill, decode}) {
      for (const Scenario& s : AttributeOptions(base)) Add(cases, s);
      for (const Scenario& s : InputOptions(base)) Add(cases, s);
    }
  }
}

void AddMasks(Cases& cases) {
  const std::vector<MaskScenario> masks = {{kU8, "b11k"},   {kI32, "hqk"}, {kI64, "1h1k"},
                                           {kBool, "q1"},   {kF32, "k"},   {kF16, "bh11"},
                                           {kBF16, "1hqk"}, {kF32, ""}};
  for (const Scenario& base : {Scenario{"prefill", kBF16, {70, 70}, {90, 90}, 4, 2},
                               Scenario{"decode", kF16, {2, 2}, {190, 190}, 4, 2}}) {
    for (const MaskScenario& mask : masks) {
      Scenario s = Named(base, StrCat("mask_", mask.dtype, "_", mask.axes));
      s.mask = mask;
      Add(cases, s);
    }
    Scenario hidden = Named(base, "all_masked");
    hidden.mask = {kBool, "qk", [](int64_t) { return 0; }};
    Add(cases, hidden);
    // Model code hides keys with a finite value. A row of nothing else is not a row without keys.
    for (const auto& [dtype, value] : HidingValues()) {
      Scenario finite = Named(base, StrCat("finite_mask_", dtype, value));
      finite.mask = {dtype, "qk", FiniteBias(base.keys[0], value)};
      Add(cases, finite);
    }
  }
}

void AddHugeScores(Cases& cases, DType dtype) {
  for (Scenario s :
       {Scenario{"prefill", dtype, {150}, {150}}, Scenario{"decode", dtype, {9}, {9}}}) {
    s.lse = false;
    MakeScoresOneHot(s, Add(cases, Named(s, "one_hot")));
    s.keys = {300};
    s.lse = true;
    MakeScoresHugeAndEqual(Add(cases, Named(s, "huge_equal_scores")));
  }
}

// Tokens after the last offset.
void AddPadding(Cases& cases, DType dtype) {
  for (Scenario base : {Scenario{"prefill", dtype, {70, 0, 9}, {33, 5, 140}},
                        Scenario{"decode", dtype, {1, 2, 1}, {33, 5, 300}}}) {
    base.packed_q = true;
    base.storage = kPacked;
    base.padding = 131;
    Add(cases, Named(base, "padding"));
    Scenario odd = Named(base, "padding_odd_heads");
    odd.q_heads = 3;
    odd.head_dim = 13;
    odd.padding = 3;
    Add(cases, odd);
    Scenario paged = Named(base, "padding_paged");
    paged.storage = kPaged;
    Add(cases, paged);
    Scenario keys_only = Named(base, "padding_keys");
    keys_only.packed_q = false;
    Add(cases, keys_only);
    Scenario empty = Named(base, "padding_only");
    empty.queries = empty.keys = {0, 0};
    Add(cases, empty);
    Scenario most = Named(base, "padding_waves");
    most.padding = 40000;
    most.tier = Tier::kMedium;
    Add(cases, most);
  }
  Add(cases, {.name = "padding_no_sequences",
              .dtype = dtype,
              .packed_q = true,
              .storage = kPacked,
              .padding = 5});
}

void AddHeadSizes(Cases& cases) {
  const std::vector<std::pair<int64_t, int64_t>> sizes = {
      {128, 128}, {256, 256}, {192, 128}, {512, 512}, {96, 96},   {8, 8},     {40, 200},
      {160, 160}, {1, 1},     {37, 51},   {100, 100}, {255, 129}, {576, 512}, {1024, 1024}};
  for (const auto& [dim, value_dim] : sizes) {
    for (const DType dtype : {kF32, kF16, kBF16}) {
      const int64_t queries = dim > 256 ? 67 : 131;
      Add(cases, {.name = StrCat("prefill_d", dim, "_", value_dim),
                  .dtype = dtype,
                  .queries = {queries},
                  .keys = {queries + 30},
                  .head_dim = dim,
                  .value_dim = value_dim,
                  .attrs = {{"causal", dtype != kF16}}});
      const std::string decode = StrCat("decode_d", dim, "_", value_dim);
      Add(cases, {decode, dtype, {1, 1}, {150, 37}, 8, 2, dim, value_dim, false, kPaged});
    }
  }
}

// Several blocks of keys for each tile shape, so that plain blocks run between those at the edges.
void AddPrefillShapes(Cases& cases) {
  const Attrs window = {{"causal", true}, {"window_left", 331}};
  const auto add = [&](int64_t dim, std::string_view name, Scenario s) -> Case& {
    s.name = StrCat("prefill_tiles_d", dim, "_", name);
    s.queries = {70, 9};
    s.keys = {522, 90};
    s.q_heads = 1;
    s.head_dim = dim;
    s.value_dim = dim == 192 ? 128 : dim;
    s.packed_q = true;
    return Add(cases, s);
  };
  for (const int64_t dim : {64, 128, 192, 256, 512}) {
    add(dim, "page7", {.storage = kPaged, .page_size = 7, .attrs = window});
    add(dim, "page256", {.dtype = kF16, .storage = kPaged, .page_size = 256, .attrs = window});
    add(dim, "bool_mask", {.storage = kPacked, .mask = MaskScenario{kBool, "qk"}});
    add(dim, "bias", {.dtype = kF16, .storage = kPadded, .mask = MaskScenario{kF16, "qk"}});
    // Scores that keep growing make each block rescale the sums before it.
    Case& rising = add(dim, "rising_scores", {.dtype = kF16, .storage = kPacked});
    Fill& keys = InputOf(rising, "k").fill;
    keys = [dim, flat = keys](int64_t i) {
      const int64_t key = i / dim;
      return flat(i) * (1 + 0.03 * static_cast<double>(key));
    };
  }
}

// One query for each sequence, as in a model's decode step.
void AddTokens(Cases& cases) {
  const Attrs options = {
      {"causal", true}, {"window_left", 70}, {"softcap", 3.0}, {"layout", "bhsd"}};
  for (const int64_t dim : {64, 128}) {
    for (const KeyStorage storage : {kDense, kPacked, kPackedPadded, kPaged}) {
      const int64_t group = (dim == 64 ? 1 : 4) + static_cast<int>(storage);
      Scenario s = {StrCat("token_d", dim, "_group", group),
                    dim == 64 ? kF16 : kBF16,
                    {1, 1, 1},
                    {150, 0, 33},
                    2 * group,
                    2,
                    dim,
                    dim,
                    false,
                    storage,
                    5};
      Add(cases, s);
      s.attrs = options;
      s.kv_index = {2, 0, 0};
      s.index_dtype = kI64;
      Add(cases, Named(s, "options"));
    }
  }
}

void AddDecodeShapes(Cases& cases) {
  for (const int64_t page : {1, 7, 16, 100, 256}) {
    for (const char* layout : {"bshd", "bhsd"}) {
      Add(cases, {.name = StrCat("decode_page", page, "_", layout),
                  .queries = {1, 1, 1, 1},
                  .keys = {600, 0, 256, 17},
                  .q_heads = 8,
                  .kv_heads = 2,
                  .head_dim = 128,
                  .storage = kPaged,
                  .page_size = page,
                  .attrs = {{"layout", layout}}});
    }
  }
  for (const auto& [group, queries] :
       {std::pair{1, 1}, {7, 1}, {16, 1}, {48, 1}, {5, 7}, {1, 16}}) {
    Add(cases, {.name = StrCat("decode_group", group, "_queries", queries),
                .queries = {queries, queries},
                .keys = {333, 64},
                .q_heads = int64_t{3} * group,
                .kv_heads = 3,
                .storage = kPaged,
                .attrs = {{"causal", true}}});
  }
  // The short sequences leave most splits of the keys empty.
  Add(cases, {"decode_empty_splits", kBF16, {1, 1, 1}, {1, 5000, 0}, 4, 1, 64, 64, false, kPaged});
}

void AddEdges(Cases& cases, DType dtype) {
  const Attrs causal = {{"causal", true}};
  const Attrs top_left = {{"causal", true}, {"causal_align", "top_left"}};
  const std::vector<Scenario> scenarios = {
      {.name = "more_queries_than_keys", .queries = {200}, .keys = {45}, .attrs = causal},
      {.name = "more_queries_top_left", .queries = {200}, .keys = {45}, .attrs = top_left},
      {.name = "decode_more_queries_than_keys", .queries = {5}, .keys = {2}, .attrs = causal},
      {.name = "one_key", .queries = {9}, .keys = {1}},
      {.name = "whole_tiles", .queries = {128}, .keys = {256}, .attrs = causal},
      {.name = "huge_window",
       .queries = {9},
       .keys = {20},
       .attrs = {{"window_left", std::numeric_limits<int64_t>::max()},
                 {"window_right", std::numeric_limits<int64_t>::max()}}},
      {.name = "sharp_softmax", .queries = {40}, .keys = {300}, .attrs = {{"scale", 16.0}}},
      {.name = "no_sequences"},
      {.name = "no_packed_sequences", .packed_q = true, .storage = kPacked},
      {.name = "no_queries", .queries = {0, 0}, .keys = {5, 5}},
      {.name = "no_keys", .queries = {5, 5}, .keys = {0, 0}},
      {.name = "no_pages", .queries = {1}, .keys = {0}, .storage = kPaged, .idle_pages = 0},
      {.name = "no_heads", .queries = {5}, .keys = {5}, .q_heads = 0, .kv_heads = 0},
      {.name = "no_head_dim", .queries = {5}, .keys = {9}, .head_dim = 0, .value_dim = 8},
      {.name = "no_value_dim", .queries = {5}, .keys = {9}, .value_dim = 0},
      {.name = "zero_kv_lens", .queries = {70, 70, 70}, .keys = {0, 90, 0}, .storage = kPadded},
      {.name = "empty_and_nan_neighbours",
       .queries = {0, 70, 0, 0, 9, 130, 1, 0},
       .keys = {11, 70, 200, 0, 0, 3, 129, 40},
       .packed_q = true,
       .storage = kPacked},
      {.name = "max_seqlen",
       .queries = {70, 9},
       .keys = {20, 140},
       .packed_q = true,
       .storage = kPacked,
       .attrs = {{"max_seqlen_q", 70}, {"max_seqlen_k", 140}}},
  };
  for (Scenario s : scenarios) {
    s.dtype = dtype;
    Add(cases, s);
  }
}

// A NaN in the middle sequence reaches the rows that use it, and no others.
void AddNaNs(Cases& cases, DType dtype) {
  for (const Scenario& base : {Scenario{"prefill", dtype, {40, 50, 30}, {40, 50, 30}},
                               Scenario{"decode", dtype, {1, 1, 1}, {40, 400, 30}}}) {
    for (const std::string name : {"q", "k", "v"}) {
      Scenario s = Named(base, "nan_in_" + name);
      s.packed_q = true;
      s.storage = kPacked;
      const int64_t at = s.head_dim * (name == "q" ? s.queries[0] * s.q_heads : s.keys[0]);
      Fill& fill = InputOf(Add(cases, s), name).fill;
      fill = Except(fill, {{at, kNaN}});
    }
  }
}

// What f32 must keep when it is split into bf16 terms.
void AddSplit(Cases& cases) {
  const auto add = [&](const char* name, int64_t dim, float q, float k, float v) -> Case& {
    Scenario s = {StrCat("bf16_terms_", name), kF32, {35}, {70}, 2, 1, dim};
    s.attrs = {{"causal", true}};
    if (dim == 24) s.mask = {kF32, "hqk"};
    Case& test = Add(cases, s);
    test.must_run = {"attention.sm80_split"};
    InputOf(test, "q").fill = Random({.scale = q, .seed = 1});
    InputOf(test, "k").fill = Random({.scale = k, .seed = 2});
    InputOf(test, "v").fill = Random({.scale = v, .seed = 3});
    return test;
  };
  add("bias", 24, 1, 1, 1);
  add("wide", 100, 1, 1, 1);
  add("tiny_v", 16, 1, 1, 0x1p-125F);
  add("huge_v", 24, 1, 1, 0x1p115F);
  add("huge_q_tiny_k", 68, 0x1p120F, 0x1p-120F, 1);
}

// Counts that do not fit a grid's y or z axis.
void AddWideGrids(Cases& cases) {
  constexpr int64_t kMany = 66000;
  for (Scenario s : {Scenario{"batch_66000", kBF16, Ints(kMany, 1), Ragged(kMany, 3), 1, 1, 8, 8,
                              false, kPadded},
                     Scenario{"heads_66000", kF16, {2}, {3}, kMany, kMany, 8},
                     Scenario{"group_66000", kBF16, {1}, {3}, kMany, 1, 8}}) {
    s.lse = false;
    Add(cases, s);
  }
}

// The f32 cases are tiny: one probability that rounds the other way is far outside their tolerance.
void AddMxfp8Cases(Cases& cases) {
  const auto add = [&](Scenario s, Attrs attrs = {}) -> Case& {
    s.name = "mxfp8_" + s.name;
    s.attrs = std::move(attrs);
    s.attrs["precision"] = "mxfp8";
    Case& test = cases.emplace_back(MakeCase(s));
    if (s.head_dim % 8 == 0) test.must_run = {"attention.sm80_mxfp8"};
    if (s.tier == Tier::kMedium) test.must_run.emplace_back("attention.sm90_mxfp8");
    return test;
  };
  add({"blocks", kF32, {5}, {70}, 2, 1, 64, 40});
  add({"window", kF32, {4}, {150}, 1, 1, 45}, {{"causal", true}, {"window_left", 40}});
  add({"paged", kF32, {1, 3, 2}, {50, 0, 37}, 2, 1, 32, 8, true, kPaged, 3});
  add({"causal", kBF16, {140}, {100}, 2, 2, 32}, {{"causal", true}, {"layout", "bhsd"}});
  add({"padded", kF16, {20, 20}, {33, 64}, 2, 1, 32, 136, false, kPadded}, {{"softcap", 2.0}});
  add({.name = "padding",
       .queries = {20, 3},
       .keys = {33, 9},
       .packed_q = true,
       .storage = kPacked,
       .padding = 7});
  add({"no_keys", kBF16, {3}, {0}});
  // The window starts inside a block of keys, and the last block of channels is short.
  add({"window_d104", kF32, {4}, {150}, 1, 1, 104}, {{"causal", true}, {"window_left", 70}});
  // Two queries end their last block of one sequence's values at different keys.
  Case& shared = add({"shared_keys",
                      kF32,
                      {2, 2, 2},
                      {45, 20},
                      2,
                      2,
                      16,
                      16,
                      false,
                      kPackedPadded,
                      16,
                      2,
                      {0, 1, 0}});
  InputOf(shared, "kv_lens").fill = Values({45, 20, 34});
  add({"indexed", kF32, {2, 1, 3}, {9, 40}, 2, 2, 16, 16, true, kPacked, 16, 2, {1, 1, 0}});
  // Probabilities far apart in a block, which fall on E4M3's subnormals.
  add({"peaked", kF32, {6}, {64}, 1, 1, 32}, {{"scale", 1.0}});
  add({.name = "finite_bias",
       .dtype = kF32,
       .queries = {6},
       .keys = {41},
       .mask = {{kF32, "qk", FiniteBias(41, -0x1p100)}}});
  add({.name = "mask", .queries = {20}, .keys = {150}, .mask = {{kBool, "qk"}}});
  // f16's largest value rounds up to 2^16, which f16 does not hold.
  InputOf(add({"top_of_range", kF16, {3}, {40}, 1, 1, 8}), "v").fill = [](int64_t i) {
    return i % 3 == 0 ? 65504 : -1;
  };
  Case& bad = add({"bad_length", kBF16, {3}, {9}, 2, 1, 32, 32, false, kPadded});
  InputOf(bad, "kv_lens").fill = Values({10});
  bad.error = "kv_lens[0] is 10";
  const auto add_medium = [&](Scenario s) {
    s.tier = Tier::kMedium;
    add(s, s.attrs);
  };
  add_medium({"waves", kBF16, {1500, 1500}, {1500, 1500}, 8, 2, 128});
  for (uint64_t seed = 0; seed < 24; ++seed) {
    Scenario s = RandomScenario(300 + seed);
    s.dtype = kBF16;
    s.queries[0] += 270;
    for (int64_t& keys : s.keys) keys += keys == 0 && s.keys.size() > 2 ? 0 : 130;
    s.head_dim = RoundUp(s.head_dim, 8);
    s.value_dim = std::min<int64_t>(RoundUp(s.value_dim.value_or(s.head_dim), 8), 128);
    add_medium(s);
  }
}

void AddMedium(Cases& cases) {
  const Attrs causal = {{"causal", true}};
  const auto add = [&](Scenario s, const Attrs& attrs = {}) -> Case& {
    s.attrs = attrs;
    s.lse = s.name.starts_with("decode");  // A sampled row of lse is a whole sequence of work.
    s.tier = Tier::kMedium;
    return Add(cases, s);
  };
  for (const int64_t dim : {64, 128, 256}) {
    add({StrCat("prefill_waves_d", dim), kBF16, Ints(3, 1100), Ints(3, 1100), 16, 4, dim});
    add({StrCat("prefill_ragged_d", dim), kF16, Ragged(9, 1200), Ragged(9, 1500), 8, 2, dim, dim,
         true, kPacked},
        causal);
    add({StrCat("decode_ragged_d", dim), kBF16, Ints(20, 1), Ragged(20, 2000), 16, 4, dim, dim,
         false, kPaged});
  }
  add({"prefill_waves", kF32, Ints(2, 900), Ragged(2, 1000), 16, 4, 80, 80, false, kPadded},
      causal);
  add({"prefill_waves_d192_128", kBF16, Ints(2, 1000), Ints(2, 1000), 24, 8, 192, 128}, causal);
  add({"prefill_waves_d512", kBF16, Ints(2, 700), Ints(2, 700), 16, 2, 512}, causal);
  add({"prefill_window", kBF16, {4000}, {4000}, 12, 4, 128},
      {{"causal", true}, {"window_left", 500}, {"layout", "bhsd"}});
  add({"prefill_waves_paged", kBF16, Ragged(8, 600), Ragged(8, 2500), 16, 4, 128, 128, true,
       kPaged},
      causal);
  add({"token_many", kBF16, Ints(700, 1), Ragged(700, 300), 8, 2, 64, 64, false, kPaged});
  add({"decode_long", kF16, {1}, {40000}, 8, 2, 128, 128, false, kPaged, 256});
  add({"decode_many", kBF16, Ragged(300, 4), Ragged(300, 200), 16, 4, 64, 64, true, kPaged},
      causal);
  add({"prefill_repeats", kBF16, Ints(8, 500), Ints(8, 40), 16, 4}).repeats = 500;
  add({"decode_repeats", kBF16, Ints(6, 1), Ragged(6, 3000), 8, 2, 128, 128, false, kPaged})
      .repeats = 500;
}

// Head sizes whose rows start off the 16-byte grid. These cases are small, but only a GPU has paths
// of its own for them.
void AddUnaligned(Cases& cases) {
  const auto add = [&](Scenario s) -> Case& {
    s.tier = Tier::kMedium;
    return Add(cases, s);
  };
  const Scenario prefill = {
      "prefill_unaligned", kF16, {133, 50}, {201, 77}, 2, 1, 100, 75, false, kPaged};
  const Scenario decode = {
      "decode_unaligned", kBF16, {3, 1, 2}, {530, 77, 1}, 8, 2, 63, 36, false, kPaged};
  for (const Scenario& base : {prefill, decode}) {
    for (const Scenario& s : AttributeOptions(base)) add(s);
    for (const Scenario& s : InputOptions(base)) add(s);
    // Every remainder by 8, rows that reach past their tile, and one side aligned.
    for (const auto& [dim, value_dim] :
         {std::pair{1, 7}, {58, 61}, {127, 123}, {128, 126}, {255, 256}}) {
      for (const int64_t idle_pages : {0, 300}) {  // The prefill kernel's two forms of copy.
        Scenario s = Named(base, StrCat("d", dim, "_", value_dim, "_idle", idle_pages));
        s.head_dim = dim;
        s.value_dim = value_dim;
        s.page_size = 7;
        s.idle_pages = idle_pages;
        add(s);
      }
    }
  }
  add({"decode_unaligned_long", kF16, {1}, {40000}, 8, 2, 250, 250, false, kPaged, 256});
  add({"decode_unaligned_repeats", kBF16, Ints(6, 1), Ragged(6, 3000), 8, 2, 101, 101, false,
       kPaged})
      .repeats = 500;
  add({.name = "prefill_unaligned_waves",
       .queries = Ragged(8, 600),
       .keys = Ragged(8, 2500),
       .q_heads = 16,
       .kv_heads = 4,
       .head_dim = 100,
       .packed_q = true,
       .storage = kPaged,
       .attrs = {{"causal", true}},
       .lse = false});
}

void AddLarge(Cases& cases) {
  const auto add = [&](Scenario s) {
    s.lse = false;
    s.tier = Tier::kLarge;
    Add(cases, s);
  };
  add({"queries_past_2_31", kBF16, Ints(33, 16384), Ints(33, 8), 32, 4, 128});
  add({"decode_keys_past_2_31", kBF16, Ints(33, 1), Ints(33, 65536), 8, 8, 128, 128, false, kDense,
       0, 0, Ints(33, 32)});
  add({"decode_pages_past_2_31",
       kF16,
       {1, 1},
       {3000, 500},
       32,
       8,
       128,
       128,
       false,
       kPaged,
       256,
       8200});
  add({.name = "mask_past_2_31",
       .queries = {47000},
       .keys = {47000},
       .q_heads = 1,
       .mask = MaskScenario{kBool, "qk"},
       .attrs = {{"causal", true}, {"window_left", 300}}});
}

Cases AllCases() {
  Cases cases;
  AddOptions(cases);
  AddMasks(cases);
  AddHeadSizes(cases);
  AddPrefillShapes(cases);
  AddDecodeShapes(cases);
  AddTokens(cases);
  for (const DType dtype : {kF32, kBF16}) {
    AddEdges(cases, dtype);
    AddNaNs(cases, dtype);
    AddHugeScores(cases, dtype);
    AddPadding(cases, dtype);
  }
  AddSplit(cases);
  AddWideGrids(cases);
  for (uint64_t seed = 0; seed < 40; ++seed) Add(cases, RandomScenario(seed));
  AddMxfp8Cases(cases);
  AddErrorCases(cases);
  AddMedium(cases);
  AddUnaligned(cases);
  AddLarge(cases);
  AddSinkCases(cases);
  AddLatentCases(cases);
  AddBiasCases(cases);
  AddBlockMaskCases(cases);
  AddMixedCases(cases);
  return cases;
}

const bool kRegistered =
    RegisterSuite({.op = "attention", .cases = AllCases, .reference = Reference});

}  // namespace

Ints Ragged(int64_t count, int64_t longest) {
  Ints lengths(count, longest);
  for (int64_t i = 1; i < count; ++i) {
    lengths[i] -= static_cast<int64_t>(RandomBits(longest, i) % (longest * 9 / 10 + 1));
  }
  return lengths;
}

}  // namespace kernelserve::attention
