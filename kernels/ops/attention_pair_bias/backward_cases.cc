#include "kernels/lib/backward/testing/sublayers.h"
#include "kernels/ops/attention_pair_bias/op.h"

namespace kernelserve::attention_pair_bias {
namespace {

std::vector<double> Gradient(const ReferenceRequest& request) {
  const TensorSpec& x = request.problem.input(kX);
  const int64_t n = x.dim(-2);
  return backward::GatedAttentionGradient(
      request,
      {.count = x.rank() == 3 ? x.dim(0) : 1,
       .tokens = n,
       .row = [n](int64_t entry, int64_t token) { return entry * n + token; },
       .bias = [n](int64_t entry, int64_t i, int64_t j) { return (entry * n + i) * n + j; },
       .z = kZ,
       .pair_norm = kPairNormWeight,
       .q_bias = kQBias,
       .unmask_empty = request.problem.GetString("fully_masked") == "unmasked"});
}

std::vector<Case> Cases() {
  using enum DType;
  std::vector<Case> cases = backward::SmallCasesOf("attention_pair_bias");
  // The second entry of the batch is all padding.
  const auto add = [&](DType z, int64_t heads, int64_t n, const Attrs& attrs) {
    Case& test = pairformer::StartCase(
        cases, "model", pairformer::Activations("x", {kF32, {2, n, 48}}), attrs, Tier::kMedium);
    test.inputs.push_back(pairformer::Activations("z", {z, {2, n, n, 128}}));
    pairformer::AddNorm(test, "norm", kF32, 48);
    pairformer::AddNorm(test, "pair_norm", kF32, 128);
    pairformer::AddHeads(test, kF32, heads * 24, 48);
    pairformer::AddLinear(test, "bias_proj", kF32, heads, 128);
    pairformer::AddMask(test, {kBool, {2, n}}, [n](int64_t i) { return i < n - 5 ? 1 : 0; });
    test.must_run = {"attention_pair_bias_backward.sm90_composed"};
  };
  add(kBF16, 16, 35, {{"residual", true}});
  add(kF32, 3, 41, {{"fully_masked", "unmasked"}});
  add(kF32, 16, 33, {{"precision", "exact"}, {"fully_masked", "unmasked"}});
  return backward::WithDOut(std::move(cases));
}

const bool kRegistered =
    RegisterSuite({.op = "attention_pair_bias_backward", .cases = Cases, .reference = Gradient});

}  // namespace
}  // namespace kernelserve::attention_pair_bias
