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
      const double cubic = std::sqrt(2 / std::numbers::pi) * (s + 0.044715 * s * s * s);
      pair.probability = round_.Stored(s * round_.F32((1 + std::tanh(cubic)) / 2));
    }
  }
};

std::vector<Case> Cases() {
  attention::VariantCases cases("gdpa");
  AddCommonCases(cases);
  cases.Packed("scaled", DType::kF32, {40}, {70}, 16, {{"scale", 0.25}});
  for (uint64_t seed = 0; seed < attention::kTiledSeeds; ++seed) {
    Rng rng(seed);
    cases.Add(WithoutOptions(attention::TiledScenario(seed, rng)), {{"scale", 0.2}});
  }
  for (const double score : {-2.5, -3.5}) AddActivationTail(cases, "scale", score);
  return cases.Take();
}

const bool kRegistered = RegisterSuite(
    {.op = "gdpa", .cases = Cases, .reference = attention::reference::ComputeWith<GeluHead>});

}  // namespace
}  // namespace kernelserve::gdpa
