#include <algorithm>
#include <cmath>
#include <memory>
#include <mutex>
#include <numeric>

#include "kernels/harness/fills.h"
#include "kernels/harness/host_call.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/lib/attention/testing/variant_cases.h"
#include "kernels/lib/attention/testing/variant_reference.h"

namespace kernelserve::attention_backward {
namespace {

using attention::Ints;
using attention::MaskScenario;
using attention::Scenario;
using attention::VariantCases;
using enum attention::KeyStorage;
using enum DType;

using attention::reference::Head;
using attention::reference::Pair;
using attention::reference::Query;

// The reference, straight from the definition.
class SoftmaxHead : public Head {
 public:
  using Head::Head;

 private:
  double Scale() const override {
    return problem_.has_attr("scale") ? problem_.GetFloat("scale") : 1 / std::sqrt(HeadDim());
  }

  std::vector<bool> Seen(int64_t i) const override {
    const bool top_left = problem_.GetString("causal_align") == "top_left";
    const int64_t diagonal = top_left ? i : i + keys_ - queries_;
    const int64_t left = problem_.GetInt("window_left");
    const int64_t right = problem_.GetBool("causal") ? 0 : problem_.GetInt("window_right");
    std::vector<bool> seen(keys_);
    for (int64_t j = 0; j < keys_; ++j) {
      seen[j] = (left < 0 || diagonal - j <= left) && (right < 0 || j - diagonal <= right);
    }
    return seen;
  }

  // Most cases make up a small lse and any out, and so stand for a softmax over further keys that
  // the call does not have. A large lse is the query's own, and the gradients are then those of its
  // softmax, whatever rounding has left of `lse` and `out`.
  bool Normalises(const Query& query) const override {
    constexpr double kLargeLse = 16;
    return call_.Lse(query) != -kInf && std::abs(call_.Lse(query)) >= kLargeLse;
  }

  void Apply(const Query& query, std::vector<Pair>& pairs) const override {
    const std::vector<double> cap_slopes = Cap(pairs);
    if (call_.Has("mask")) Mask(query, pairs);
    Normalises(query) ? ApplySoftmax(pairs) : ApplyGivenSoftmax(query, pairs);
    for (Pair& pair : pairs) {
      pair.mask_gradient = round_.Stored(pair.gradient);
      pair.gradient *= cap_slopes[pair.key];
    }
  }

  // Returns the softcap's derivative at each key.
  std::vector<double> Cap(std::vector<Pair>& pairs) const {
    const double cap = problem_.GetFloat("softcap");
    std::vector<double> slopes(keys_, 1);
    if (cap == 0) return slopes;
    for (Pair& pair : pairs) {
      const double squashed = round_.Stored(std::tanh(pair.probability / cap));
      pair.probability = round_.Stored(cap * squashed);
      slopes[pair.key] = 1 - squashed * squashed;
    }
    return slopes;
  }

  void Mask(const Query& query, std::vector<Pair>& pairs) const {
    const std::vector<double> mask = call_.MaskRow(query, keys_);
    if (IsFloat(call_.Spec("mask").dtype)) {
      for (Pair& pair : pairs) pair.probability = round_.F32(pair.probability + mask[pair.key]);
    } else {
      std::erase_if(pairs, [&](const Pair& pair) { return mask[pair.key] == 0; });
    }
  }

  void ApplyGivenSoftmax(const Query& query, std::vector<Pair>& pairs) const {
    const double lse = call_.Lse(query);
    const double delta = Dot(call_.QueryVector(query, "d_out"), call_.QueryVector(query, "out"));
    if (lse == -kInf) pairs.clear();
    for (Pair& pair : pairs) {
      pair.probability = round_.Stored(std::exp(round_.F32(pair.probability - lse)));
      pair.gradient = pair.probability * round_.F32(pair.gradient - delta);
    }
  }
};

std::vector<double> Reference(const ReferenceRequest& request) {
  if (request.result != "d_mask") return attention::reference::ComputeWith<SoftmaxHead>(request);
  const attention::reference::Call call(request);
  const Rounding round(request);
  const int64_t batch =
      call.Has("cu_seqlens_q") ? call.Spec("cu_seqlens_q").dim(0) - 1 : call.Spec("q").dim(0);
  std::vector<double> sums(call.Spec("mask").elements());
  for (int64_t i = 0; i < batch * call.Heads("q"); ++i) {
    Query query = {.sequence = i / call.Heads("q"), .head = i % call.Heads("q")};
    const SoftmaxHead head(request, query.sequence, query.head * call.Heads("k") / call.Heads("q"));
    for (; query.position < call.Queries(query.sequence); ++query.position) {
      for (const Pair& pair : head.PairsOf(query)) {
        double& sum = sums[call.MaskIndex(query, pair.key)];
        sum = round.F32(sum + pair.mask_gradient);
      }
    }
  }
  return ComputeElements(request, [&](int64_t i) { return sums[i]; });
}

// Where `lse` is small the gradients are a formula in it and `out`, so any values test them, and
// these cost no forward pass. Every eleventh query is marked as one that saw no key.
void MakeUpForwardPass(const Scenario& s, Case& test) {
  const TensorSpec out = InputOf(test, "d_out").spec;
  test.inputs.push_back({"out", out, Pooled({.scale = 0.5})});
  const int64_t longest = s.queries.empty() ? 0 : std::ranges::max(s.queries);
  const Shape lse =
      s.packed_q ? Shape{s.q_heads, out.dim(0)} : Shape{out.dim(0), s.q_heads, longest};
  test.inputs.push_back({"lse", {kF32, lse}, [](int64_t i) {
                           return i % 11 == 10 ? -kInf : 4 + RandomValue({.scale = 0.5}, i);
                         }});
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
        *values = (*FindSuite("attention"))
                      ->reference({call.problem, call.inputs, Arithmetic::kExact, result, rows});
      });
      return (*values)[i];
    };
  }
}

void AddLargeLse(VariantCases& cases) {
  attention::AddLargeScores("scale", [&](const Scenario& s, attention::FillScores fill) {
    Case& test = cases.Add(s);
    fill(s, test);
    GiveForwardPass(test);
  });
  for (const DType dtype : {kF32, kF16, kBF16}) {
    Case& capped =
        cases.Add({"large_equal_capped", dtype, {20}, {150}, 2, 1, dtype == kF16 ? 128 : 56},
                  {{"softcap", dtype == kF32 ? 8192.0 : 1024.0}, {"window_left", 70}});
    attention::MakeScoresHugeAndEqual(capped);
    GiveForwardPass(capped);
  }
  for (const auto& [dtype, value] : attention::HidingValues()) {
    Scenario hidden = {StrCat("large_bias", value), dtype, {40}, {150}, 2, 1, 16};
    hidden.mask = {dtype, "qk", attention::FiniteBias(150, value)};
    Case& test = cases.Add(hidden);
    GiveForwardPass(test);
    test.outputs = {"d_mask"};
  }
}

void AddOptions(VariantCases& cases) {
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
    Case& test = cases.Add(random);
    if (random.mask && IsFloat(random.mask->dtype)) test.outputs = {"d_mask"};
  }
  // The keys past kv_lens share a tile with those that a query with a NaN lse sees.
  Case& poisoned = cases.Add({"nan_lse", kBF16, {9, 9}, {20, 40}, 1, 1, 16, 16, false, kPadded});
  InputOf(poisoned, "lse").fill = [](int64_t i) { return i == 3 ? kNaN : 4; };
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

void AddMaskGradients(VariantCases& cases) {
  const auto add = [&](Scenario s, DType dtype, const std::string& axes,
                       const Attrs& attrs = {}) -> Case& {
    s.name = StrCat("d_mask_", s.name, "_", axes);
    s.mask = MaskScenario{dtype, axes};
    Case& test = cases.Add(s, attrs);
    test.outputs = {"d_mask"};
    return test;
  };
  // Several tiles each way, in the mask or in what it is broadcast to.
  add({"tiles", kF32, {131}, {140}, 1, 1, 4}, kF32, "qk", {{"causal", true}, {"window_left", 30}});
  add({"tiles", kF32, {131}, {140}, 1, 1, 4}, kF32, "k");
  add({"tiles", kF32, {131}, {140}, 1, 1, 4}, kF32, "q1");
  add({"grouped", kBF16, {9, 9}, {20, 20}, 4, 2, 8}, kBF16, "bhqk", {{"layout", "bhsd"}});
  add({"shared", kF16, {9, 9, 9}, {20, 20, 20}, 4, 2, 8}, kF32, "1hqk", {{"softcap", 1.5}});
  add({"alike", kBF16, {9, 9, 9}, {20, 20, 20}, 32, 2, 8}, kF32, "h11");
  Scenario packed = {"packed", kF32, {7, 0, 12}, {20, 5, 3}, 2, 1, 8, 8, true, kPacked};
  add(packed, kF32, "b1qk");
  packed.storage = kPadded;
  packed.kv_index = {2, 0, 0};
  add(packed, kF16, "hqk");
  add({"no_heads", kF32, {5}, {6}, 0, 0, 8}, kF32, "qk");
  add({"waves", kBF16, Ints(6, 200), Ints(6, 200), 4, 4, 32}, kF32, "1hqk").tier = Tier::kMedium;

  const char* error = "output 'd_mask' needs a floating input 'mask'";
  Case& boolean = add({"bool", kBF16, {5}, {6}, 2, 1, 8}, kBool, "qk");
  boolean.error = error;
  boolean.must_run = {};
  Case& absent = cases.Add({"d_mask_absent", kBF16, {5}, {6}, 2, 1, 8});
  absent.outputs = {"d_mask"};
  absent.error = error;
  absent.must_run = {};
}

// For the kernels that sort a mask's blocks into hidden, shown and mixed.
void AddMaskBlocks(VariantCases& cases) {
  const auto add = [&](Scenario s, MaskScenario mask, const Attrs& attrs = {}) -> Case& {
    s.name = StrCat("blocks_", s.name, "_", s.head_dim);
    s.mask = std::move(mask);
    Case& test = cases.Add(s, attrs);
    test.must_run = {"attention_backward.sm80", "attention_backward.mfma"};
    if (!IsFloat(s.mask->dtype) || !test.attrs.contains("softcap")) {
      test.must_run.emplace_back("attention_backward.sm90");
    }
    return test;
  };
  // Of 136 keys, the first sequence shows 70, and the second the last 72.
  const auto padding = [](double shown, double hidden) -> Fill {
    return [=](int64_t i) { return i < 70 || i >= 200 ? shown : hidden; };
  };
  // Blocks of 64 that are shown, hidden and mixed in turn, along both axes and between heads.
  const auto chequered = [](int64_t queries, int64_t keys, double shown, double hidden) -> Fill {
    return [=](int64_t i) {
      const int64_t kind = (i / keys / queries + i / keys % queries / 64 + i % keys / 64) % 3;
      return kind == 0 || (kind == 2 && RandomBits(3, i) % 2 == 0) ? shown : hidden;
    };
  };
  for (const int64_t dim : {24, 72, 136}) {
    const DType dtype = dim == 72 ? kF16 : kBF16;
    const DType other = dim == 72 ? kBF16 : kF16;
    add({"padding", dtype, {66, 66}, {136, 136}, 1, 1, dim}, {kBool, "b11k", padding(1, 0)});
    add({"bias", other, {130}, {136}, 2, 1, dim}, {other, "hqk", chequered(130, 136, 0, -kInf)});
    add({"unaligned", dtype, {200}, {197}, 1, 1, dim, 16}, {kU8, "qk", chequered(200, 197, 1, 0)},
        {{"causal", true}, {"layout", "bhsd"}});
    Scenario shared = {"shared", other, {70, 9, 0, 30}, {131, 12, 70}, 2, 1, dim, 8, true};
    shared.storage = kPackedPadded;
    shared.kv_index = {2, 0, 1, 0};
    add(shared, {kF32, "b11k"}, {{"window_left", 100}, {"softcap", 1.5}});
    // The first queries of the second sequence see only what a finite bias hides.
    GiveForwardPass(add({"finite", dtype, {80, 80}, {136, 136}, 1, 1, dim, 8},
                        {kF32, "b11k", padding(0, dim == 24 ? -0x1.fep127 : -1e9)},
                        {{"causal", true}}));
    const Scenario hot = {"one_hot", dtype, {70}, {70}, 1, 1, dim + 32, 8};
    Case& large = add(hot, {kBool, "1", Constant(1)});
    attention::MakeScoresOneHot(hot, large);
    GiveForwardPass(large);
  }
  add({"queries", kBF16, {136, 136}, {70, 70}, 1, 1, 8}, {kI32, "b1q1", padding(1, 0)});
  add({"widest", kBF16, {70}, {70}, 1, 1, 256}, {kBF16, "qk"}, {{"causal", true}});
  for (uint64_t seed = 0; seed < 30; ++seed) {
    Rng rng(seed);
    Scenario random = attention::RandomScenario(200 + seed);
    if (random.storage == kPaged) random.storage = kPadded;
    random.dtype = rng.Pick({kF16, kBF16});
    random.head_dim = 8 * rng.Between(1, 32 >> seed % 3);
    random.value_dim = 8 * rng.Between(1, 32 >> seed % 3);
    random.queries[0] += 20;
    add(random, {rng.Pick({kBool, kI64, kF32, random.dtype}),
                 rng.Pick({"bhqk", "qk", "b11k", "h1k", "b1q1"})})
        .tier = Tier::kMedium;
  }
  for (const int64_t dim : {64, 128, 256}) {
    add({"waves", kBF16, Ints(4, 600), Ints(4, 712), 8, 4, dim},
        {kBool, "b1qk", chequered(600, 712, 1, 0)}, {{"causal", dim == 128}})
        .tier = Tier::kMedium;
  }
}

// Several tiles each way, for the Hopper kernels that take wide heads, kv_index and masks.
void AddSweeps(VariantCases& cases) {
  for (uint64_t seed = 0; seed < 36; ++seed) {
    Rng rng(seed);
    Scenario s = attention::TiledScenario(attention::kTiledSeeds + seed, rng);
    if (seed % 2 == 0) s.head_dim = rng.Pick({136, 192, 256});
    if (seed % 4 == 0) s.value_dim = rng.Pick({128, 200, 256});
    if (seed % 3 != 0) s.kv_index = {0, rng.Between(0, 2), seed % 3 == 1 ? 0 : 2};
    if (seed % 5 < 3) {
      s.mask = {rng.Pick({kBool, kU8, kI32, kF32, kF16, kBF16}),
                rng.Pick({"bhqk", "qk", "b11k", "h1k", "b1q1"})};
    }
    cases.Add(s);
  }
  for (const int64_t dim : {64, 128, 256}) {
    // Readers that use more and fewer of the keys than the one before, and more than 32 of them.
    Scenario s = {StrCat("readers_", dim), kBF16, Ints(70, 50), {300, 300, 300}, 4, 2, dim};
    s.storage = kPadded;
    s.tier = Tier::kMedium;
    for (int64_t i = 0; i < 70; ++i) s.kv_index.push_back(i % 7 == 0 ? 2 : 0);
    Case& test = cases.Add(s, {{"causal", true}});
    InputOf(test, "kv_lens").fill = [](int64_t i) { return 1 + (i * 67) % 290; };
    test.repeats = 50;
    // More than 32 steps, of which a mask hides the first 32 as a whole.
    s = {StrCat("long_sweep_", dim), kF16, {2400}, {130}, 2, 1, dim};
    s.tier = Tier::kMedium;
    s.mask = {kBool, "q1", [](int64_t i) { return i > 100 && i < 700 ? 1 : 0; }};
    cases.Add(s);
  }
  attention::AddLargeScores("scale", [&](Scenario s, attention::FillScores fill) {
    if (s.dtype == kF32) return;
    s.name += "_wide";
    s.head_dim = 256;
    s.tier = Tier::kMedium;
    Case& test = cases.Add(s);
    fill(s, test);
    GiveForwardPass(test);
  });
}

std::vector<Case> Cases() {
  VariantCases cases("attention_backward", MakeUpForwardPass);
  AddCommonCases(cases, {.causal = {{"causal", true}}});
  AddOptions(cases);
  AddLargeLse(cases);
  AddMaskGradients(cases);
  AddMaskBlocks(cases);
  AddSweeps(cases);
  for (uint64_t seed = 0; seed < attention::kTiledSeeds; ++seed) {
    Rng rng(seed);
    cases.Add(attention::TiledScenario(seed, rng));
  }
  return cases.Take();
}

const bool kRegistered = RegisterSuite({.op = "attention_backward",
                                        .cases = Cases,
                                        .reference = Reference,
                                        .may_vary = attention::IsAtomicGradient});

}  // namespace
}  // namespace kernelserve::attention_backward
