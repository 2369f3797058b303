#include "kernels/lib/attention/testing/variant_cases.h"
#include "kernels/ops/gdpa/reference.h"

namespace kernelserve::gdpa {
namespace {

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

const bool kRegistered = RegisterSuite({.op = "gdpa", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::gdpa
