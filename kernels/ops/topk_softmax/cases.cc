#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/rng.h"
#include "kernels/ops/topk_softmax/reference.h"

namespace kernelserve::topk_softmax {
namespace {

using enum DType;

void AddCases(std::vector<Case>& cases, bool renormalize) {
  const auto add = [&](std::string_view name, DType dtype, const Shape& shape, int64_t k,
                       const Fill& fill = nullptr) -> Case& {
    return cases.emplace_back(Case{StrCat(name, "_", dtype, renormalize ? "" : "_over_all"),
                                   {{"logits", {dtype, shape}, fill}},
                                   {{"k", k}, {"renormalize", renormalize}}});
  };
  for (const DType dtype : {kF32, kF16, kBF16}) add("usual", dtype, {67, 128}, 8);
  add("to_f32", kBF16, {67, 60}, 4).attrs["out_dtype"] = "f32";
  add("one_expert", kF32, {5, 1}, 1);
  add("one_token", kBF16, {257}, 3);
  add("rank_3", kF16, {3, 7, 8}, 2);
  add("no_tokens", kF32, {0, 8}, 2);
  add("all_chosen", kF32, {19, 70}, 70);
  add("ties", kF32, {33, 100}, 40, Integers(1, -2, 2));
  add("signed_zeros", kF32, {1, 4}, 3, Values({-0.0, 0.0, -1, -0.0}));
  add("huge_logits", kF32, {33, 16}, 4, Random({.scale = 1e30F}));
  add("masked", kF32, {2, 4}, 3, Values({-kInf, 1, -kInf, 2, -kInf, -kInf, -kInf, -kInf}));
  add("non_finite", kF32, {4, 3}, 2, Values({kNaN, 1, 2, kInf, 0, -kNaN, 1, kInf, 0, 3, 2, 1}));
  add("many_tokens", kBF16, {70001, 256}, 8).tier = Tier::kMedium;
  add("many_experts", kF32, {40, 70001}, 6).tier = Tier::kMedium;
  add("vast", kBF16, {(int64_t{1} << 23) + 5, 256}, 2).tier = Tier::kLarge;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Rng rng(seed);
    const int64_t experts = rng.Between(1, 200);
    const Shape shape = {rng.Between(20, 60), experts};
    const DType dtype = rng.FloatDType();
    add(StrCat("random_", seed), dtype, shape, rng.Between(1, experts));
  }
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  for (const bool renormalize : {true, false}) AddCases(cases, renormalize);
  return cases;
}

const bool kRegistered = RegisterSuite({"topk_softmax", Cases, Reference});

}  // namespace
}  // namespace kernelserve::topk_softmax
