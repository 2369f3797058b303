#include <cmath>
#include <numbers>

#include "kernels/lib/attention/testing/variant_cases.h"
#include "kernels/lib/attention/testing/variant_reference.h"

namespace kernelserve::gdpa {
namespace {

using attention::reference::Head;
using attention::reference::Pair;
using attention::reference::Query;

// The reference, straight from the definition.
class GeluHead : public Head {
 public:
  using Head::Head;

 private:
  double Scale() const override { return problem_.GetFloat("scale"); }
  std::vector<bool> Seen(int64_t /*position*/) const override {
    std::vector<bool> all(keys_, true);
    return all;
  }
  bool Normalises(const Query& /*query*/) const override { return false; }

  void Apply(const Query& /*query*/, std::vector<Pair>& pairs) const override {
    for (Pair& pair : pairs) {
      const double s = pair.probability;
      const double factor = std::sqrt(2 / std::numbers::pi);
      const double t = round_.F32(std::tanh(round_.F32(factor * (s + 0.044715 * s * s * s))));
      const double gate = round_.F32((1 + t) / 2);
      const double gate_slope = (1 - round_.F32(t * t)) / 2 * factor * (1 + 3 * 0.044715 * s * s);
      pair.probability = round_.Stored(s * gate);
      pair.gradient *= round_.F32(gate + s * gate_slope);
    }
  }
};

std::vector<Case> CasesOf(const std::string& op) {
  attention::VariantCases cases(op);
  AddCommonCases(cases);
  cases.Packed("scaled", DType::kF32, {40}, {70}, 16, {{"scale", 0.25}});
  for (const DType dtype : FloatDTypes()) {
    cases.Add({"grouped", dtype, {11, 11}, {17, 17}, 4, 2, 8, 16}, {{"scale", -0.5}});
  }
  if (cases.backward()) {
    // Whole steps and ragged ones, in each width of the matrix kernels.
    for (const int64_t dim : {24, 72, 136}) {
      cases
          .Add({StrCat("steps_", dim),
                dim == 72 ? DType::kF16 : DType::kBF16,
                {70},
                {67},
                1,
                1,
                dim},
               {{"scale", 0.2}})
          .must_run = {"gdpa_backward.sm80", "gdpa_backward.mfma"};
    }
  }
  for (uint64_t seed = 0; seed < attention::kTiledSeeds; ++seed) {
    Rng rng(seed);
    cases.Add(WithoutOptions(attention::TiledScenario(seed, rng)), {{"scale", 0.2}});
  }
  for (const double score : {-2.5, -3.5}) AddActivationTail(cases, "scale", score);
  return cases.Take();
}

bool RegisterCases(const std::string& op) {
  return RegisterSuite({.op = op,
                        .cases = [op] { return CasesOf(op); },
                        .reference = attention::reference::ComputeWith<GeluHead>});
}

const bool kRegistered = RegisterCases("gdpa") && RegisterCases("gdpa_backward");

}  // namespace
}  // namespace kernelserve::gdpa
