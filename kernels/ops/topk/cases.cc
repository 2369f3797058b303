#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/harness/reference_tools.h"
#include "kernels/harness/rng.h"

namespace kernelserve::topk {
namespace {

using enum DType;

void ComputeRow(const ReferenceRequest& request, int64_t row, std::span<double> out) {
  std::vector<double> x(request.problem.input(0).dim(-1));
  for (int64_t i = 0; i < std::ssize(x); ++i) x[i] = request.Load(0, row * std::ssize(x) + i);
  std::vector<int64_t> order(x.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, order.begin() + std::ssize(out), [&](int64_t a, int64_t b) {
    if (std::isnan(x[a]) != std::isnan(x[b])) return std::isnan(x[a]);
    return x[a] > x[b] || (!(x[a] < x[b]) && a < b);
  });
  if (request.result != "weights") {
    std::ranges::transform(std::span(order).first(out.size()), out.begin(), [&](int64_t i) {
      return request.result == "values" ? x[i] : static_cast<double>(i);
    });
    return;
  }
  const Rounding round(request);
  const auto term = [&](int64_t i) { return round.F32(std::exp(round.F32(x[i] - x[order[0]]))); };
  if (request.problem.GetBool("renormalize")) order.resize(out.size());
  double sum = 0;
  for (const int64_t i : order) sum = round.F32(sum + term(i));
  for (size_t j = 0; j < out.size(); ++j) out[j] = term(order[j]) / sum;
}

std::vector<double> Reference(const ReferenceRequest& request) {
  return ComputeRows(request, request.problem.GetInt("k"),
                     [&](int64_t row, std::span<double> out) { ComputeRow(request, row, out); });
}

void AddCases(std::vector<Case>& cases, const char* input, const Attrs& attrs,
              const char* suffix = "") {
  const bool softmax = !attrs.empty();
  const auto add = [&](std::string_view name, DType dtype, const Shape& shape, int64_t k,
                       const Fill& fill = nullptr) -> Case& {
    cases.push_back({StrCat(name, "_", dtype, suffix), {{input, {dtype, shape}, fill}}, attrs});
    cases.back().attrs["k"] = k;
    return cases.back();
  };
  for (const DType dtype : {kF32, kF16, kBF16}) add("usual", dtype, {67, 128}, 8);
  add("out_dtype", kBF16, {67, 60}, 4).attrs["out_dtype"] = softmax ? "f32" : "i32";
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
  // The same, in more rows than a GPU has multiprocessors.
  add("non_finite_rows", kF32, {300, 3}, 2,
      Except(Integers(1, -2, 2), {{0, kNaN}, {3, kInf}, {5, -kNaN}, {7, kInf}, {9, -kInf}}));
  // Rows of one block, of several, and of several whose results must be merged.
  const Fill odd = Except(Random({}), {{5, kNaN}, {4500, -kNaN}, {9001, kInf}});
  const Fill sparse = Except(Constant(-kInf), {{8500, 1}, {8999, 2}, {9000, -3}});
  for (const int64_t k : {1, 50, 128, 1024, 1025, 5000, 9000}) {
    add(StrCat("wide_", k), k % 2 == 0 ? kF32 : kBF16, {2, 9000}, k);
  }
  add("rising", kF32, {1, 4200}, 60, [](int64_t i) { return static_cast<double>(i); });
  add("whole_block", kF16, {3, 4096}, 4096);
  add("three_levels", kF32, {20'481}, 1000);
  add("wide_ties", kF16, {3, 4097}, 70, Integers(1, -2, 2));
  add("wide_equal", kF32, {1, 8193}, 1500, Constant(1));
  add("wide_non_finite", kF32, {3, 9000}, 5, odd);
  add("wide_masked", kBF16, {3, 9000}, 5, sparse);
  add("several_slabs", kF32, {2300, 8192}, 8000).tier = Tier::kMedium;
  if (!softmax) add("none", kF32, {3, 0}, 0);
  add("too_many", kF32, {3, 8}, 9).error = "attribute 'k' is 9";
  for (const int64_t k : {1, 50, 1000, 30'000, 128'256}) {
    add(StrCat("vocabulary_", k), kF32, {4, 128'256}, k).tier = Tier::kMedium;
  }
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

std::vector<Case> TopkCases() {
  std::vector<Case> cases;
  AddCases(cases, "x", {});
  return cases;
}

std::vector<Case> SoftmaxCases() {
  std::vector<Case> cases;
  AddCases(cases, "logits", {{"renormalize", true}});
  AddCases(cases, "logits", {{"renormalize", false}}, "_over_all");
  return cases;
}

const bool kRegistered =
    RegisterSuite({"topk", TopkCases, Reference, [](const Problem&) { return Tolerance(); }}) &&
    RegisterSuite({"topk_softmax", SoftmaxCases, Reference});

}  // namespace
}  // namespace kernelserve::topk
