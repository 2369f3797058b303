// Builds the selftest's cases for a variant of attention, and has the cases that all variants
// share.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/harness/rng.h"
#include "kernels/lib/attention/testing/scenario.h"

namespace kernelserve::attention {

using Ints = std::vector<int64_t>;

// The cases of one operator, made from scenarios of attention. The operator's schema says whether
// it has keys of its own, and whether it takes d_out.
class VariantCases {
 public:
  // Adds the inputs that only this operator has.
  using Complete = std::function<void(const Scenario&, Case&)>;

  explicit VariantCases(const std::string& op, Complete complete = nullptr);

  bool self_attention() const { return op_->InputIndex("cu_seqlens_k") < 0; }
  bool backward() const { return op_->InputIndex("d_out") >= 0; }
  std::vector<Case> Take() { return std::move(cases_); }

  // `targets` become the input num_targets.
  Case& Add(Scenario s, const Attrs& attrs = {}, const std::vector<double>& targets = {});
  // Packed sequences, with two query heads on one KV head.
  Case& Packed(std::string name, DType dtype, Ints queries, Ints keys, int64_t dim,
               const Attrs& attrs = {}, const std::vector<double>& targets = {});

 private:
  bool HopperTakes(const Scenario& s) const;

  const OpDef* op_;
  Complete complete_;
  std::vector<Case> cases_;
};

// The attributes with which the common cases reach an operator's options.
struct CommonAttrs {
  Attrs causal = {};
  Attrs mixed_heads = {};  // A softmax in the first head only.
};

// Odd and empty shapes, padding, bad offsets, and large calls.
void AddCommonCases(VariantCases& cases, const CommonAttrs& attrs = {});

// Softmaxes whose sum an f32 lse cannot hold beside their maximum. `scale` names that attribute.
// `add` makes the case of a scenario, and must pass it to `fill`, which sets q and k.
using FillScores = void (*)(const Scenario&, Case&);
void AddLargeScores(const char* scale, const std::function<void(Scenario, FillScores fill)>& add);

// Every score is near `score`, where silu or gelu is the small difference of 1 and a tanh.
void AddActivationTail(VariantCases& cases, const char* scale, double score);

// A 16-bit call of several tiles each way that the Hopper kernels take, for each seed below
// kTiledSeeds. It has attention's options; WithoutOptions removes them.
inline constexpr uint64_t kTiledSeeds = 24;
Scenario TiledScenario(uint64_t seed, Rng& rng);
Scenario WithoutOptions(Scenario s);

// An OpSuite::may_vary.
bool IsAtomicGradient(std::string_view kernel, std::string_view result);

}  // namespace kernelserve::attention
