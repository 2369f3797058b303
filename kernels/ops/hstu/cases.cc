#include <algorithm>
#include <cmath>

#include "kernels/lib/attention/testing/variant_cases.h"
#include "kernels/lib/attention/testing/variant_reference.h"

namespace kernelserve::hstu {
namespace {

using attention::Ints;
using attention::Scenario;
using attention::VariantCases;
using enum DType;

using attention::reference::Head;
using attention::reference::Pair;
using attention::reference::Query;

// The reference, straight from the definition.
class HstuHead : public Head {
 public:
  HstuHead(const ReferenceRequest& request, int64_t sequence, int64_t kv_head)
      : Head(request, sequence, kv_head),
        cross_(problem_.has_attr("num_softmax_heads")),
        targets_(call_.Has("num_targets") ? call_.Int("num_targets", sequence) : 0) {}

 private:
  double Scale() const override {
    if (problem_.has_attr("alpha")) return problem_.GetFloat("alpha");
    return 1 / (cross_ ? std::sqrt(HeadDim()) : HeadDim());
  }

  std::vector<bool> Seen(int64_t position) const override {
    return cross_ ? SeenByCrossAttention(position) : SeenBySelfAttention(position);
  }

  std::vector<bool> SeenByCrossAttention(int64_t i) const {
    const bool causal =
        problem_.has_attr("causal") ? problem_.GetBool("causal") : call_.Has("num_targets");
    const int64_t history = queries_ - targets_;
    std::vector<bool> seen(keys_);
    for (int64_t j = 0; j < keys_; ++j)
      seen[j] = !causal || i >= history || j <= i + keys_ - history;
    return seen;
  }

  std::vector<bool> SeenBySelfAttention(int64_t i) const {
    const int64_t context = problem_.GetInt("contextual_len");
    const int64_t reach = problem_.GetInt("max_attn_len");
    const bool has_targets = call_.Has("num_targets");
    const int64_t m = (context > 0 ? keys_ - context + 1 : keys_) - targets_;
    const auto id = [&](int64_t p) {
      if (context > 0) p = std::max<int64_t>(p - context + 1, 0);
      return has_targets ? std::min(p, m) : p;
    };
    std::vector<bool> seen(keys_);
    for (int64_t j = 0; j < keys_; ++j) {
      const int64_t d = id(i) - id(j);
      seen[j] = ((i == j || d > 0) && (reach == 0 || d <= reach)) ||
                (context > 0 && id(i) == 0 && id(j) < m);
    }
    return seen;
  }

  bool Normalises(const Query& query) const override {
    return cross_ && query.head < problem_.GetInt("num_softmax_heads");
  }

  void Apply(const Query& query, std::vector<Pair>& pairs) const override {
    Normalises(query) ? ApplySoftmax(pairs) : ApplySilu(pairs);
  }

  void ApplySilu(std::vector<Pair>& pairs) const {
    const double gain = problem_.GetFloat("attn_scale");
    for (Pair& pair : pairs) {
      const double s = pair.probability;
      const double gate = round_.F32(1 / (1 + std::exp(-s)));
      pair.probability = round_.Stored(gain * round_.Stored(s * gate));
      pair.gradient = round_.Stored(gain * pair.gradient) *
                      round_.F32(gate + round_.F32(s * gate) * round_.F32(1 - gate));
    }
  }

  bool cross_;
  int64_t targets_;
};

void AddOptions(VariantCases& cases) {
  const Ints lengths = {150, 7, 3};
  const std::vector<double> targets = {70, 7, 0};
  const auto add = [&](const char* name, Attrs attrs, const std::vector<double>& counts) {
    attrs.insert({{"alpha", 0.4}, {"attn_scale", 0.1}});
    cases.Packed(name, kF32, lengths, {90, 20, 5}, 8, attrs, counts);
  };
  add("targets", {}, targets);
  if (cases.self_attention()) {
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
  if (cases.backward()) {
    std::vector<std::string>& must_run =
        cases.Packed("scaled_targets", kF16, {70, 9}, {75, 5}, 8, {{"attn_scale", 0.01}}, {4, 7})
            .must_run;
    must_run.insert(must_run.end(),
                    {"hstu_cross_attn_backward.sm80", "hstu_cross_attn_backward.mfma"});
  }
  cases.Packed("too_many_softmax_heads", kF32, {2}, {2}, 8, {{"num_softmax_heads", 3}}).error =
      "expected at most 2, the heads of q";
}

void AddBadTargets(VariantCases& cases) {
  for (const auto& [count, error] :
       {std::pair{-1.0, "num_targets[1] is -1"}, {10.0, "num_targets[1] is 10"}}) {
    cases.Packed(StrCat("targets_", count), kBF16, {4, 9}, {4, 9}, 8, {}, {0, count}).error = error;
  }
}

Attrs RandomAttrs(const VariantCases& cases, const Scenario& s, Rng& rng) {
  Attrs attrs = {{"alpha", rng.Pick({0.125, 0.3, -0.2})}, {"attn_scale", rng.Pick({1.0, 0.01})}};
  if (cases.self_attention()) {
    if (rng.OneIn(2)) attrs["contextual_len"] = rng.Between(1, rng.Pick({8, 200}));
    if (rng.OneIn(2)) attrs["max_attn_len"] = rng.Between(1, rng.Pick({8, 250}));
  } else {
    if (rng.OneIn(2)) attrs["causal"] = !rng.OneIn(4);
    if (rng.OneIn(2)) attrs["num_softmax_heads"] = rng.Between(1, s.q_heads);
  }
  return attrs;
}

void AddTiled(VariantCases& cases, uint64_t seed) {
  Rng rng(seed);
  const Scenario s = WithoutOptions(attention::TiledScenario(seed, rng));
  const Attrs attrs = RandomAttrs(cases, s, rng);
  std::vector<double> targets;
  if (rng.OneIn(2)) {
    for (const int64_t queries : s.queries) {
      targets.push_back(static_cast<double>(rng.Between(0, queries)));
    }
  }
  cases.Add(s, attrs, targets);
}

std::vector<Case> CasesOf(const std::string& op) {
  VariantCases cases(op);
  if (cases.self_attention()) {
    AddCommonCases(cases);
  } else {
    AddCommonCases(cases,
                   {.causal = {{"causal", true}}, .mixed_heads = {{"num_softmax_heads", 1}}});
    attention::AddLargeScores("alpha", [&](const Scenario& s, attention::FillScores fill) {
      fill(s, cases.Add(s, {{"num_softmax_heads", s.q_heads}}));
    });
  }
  AddOptions(cases);
  AddBadTargets(cases);
  for (uint64_t seed = 0; seed < attention::kTiledSeeds; ++seed) AddTiled(cases, seed);
  for (const double score : {-4.0, -9.0}) AddActivationTail(cases, "alpha", score);
  return cases.Take();
}

bool Register(const std::string& op) {
  return RegisterSuite({.op = op,
                        .cases = [op] { return CasesOf(op); },
                        .reference = attention::reference::ComputeWith<HstuHead>,
                        .may_vary = attention::IsAtomicGradient});
}

const bool kRegistered = Register("hstu_attn") && Register("hstu_attn_backward") &&
                         Register("hstu_cross_attn") && Register("hstu_cross_attn_backward");

}  // namespace
}  // namespace kernelserve::hstu
