#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::topk_sigmoid {
namespace {

using enum DType;

// The indices of `values`, greatest first, with NaN above every number.
std::vector<int64_t> Ranking(std::span<const double> values) {
  std::vector<int64_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t i) { return std::isnan(values[i]) ? kInf : values[i]; });
  return order;
}

std::vector<int64_t> Choose(const Problem& problem, std::span<const double> biased) {
  std::vector<int64_t> chosen = Ranking(biased);
  if (problem.has_attr("topk_groups")) {
    const int64_t size = std::ssize(biased) / problem.GetInt("groups");
    std::vector<double> sums;
    for (int64_t first = 0; first < std::ssize(biased); first += size) {
      const std::vector<int64_t> best = Ranking(biased.subspan(first, size));
      sums.push_back(biased[first + best[0]] + biased[first + best[1]]);
    }
    std::vector<int64_t> kept = Ranking(sums);
    kept.resize(problem.GetInt("topk_groups"));
    std::erase_if(chosen, [&](int64_t i) { return std::ranges::count(kept, i / size) == 0; });
  }
  chosen.resize(problem.GetInt("k"));
  return chosen;
}

void ComputeRow(const ReferenceRequest& request, int64_t row, std::span<double> out) {
  const Problem& problem = request.problem;
  const Rounding round(request);
  const int64_t experts = problem.input(0).dim(-1);
  std::vector<double> scores(experts);
  std::vector<double> biased(experts);
  for (int64_t i = 0; i < experts; ++i) {
    const double power = std::exp(-request.Load(0, row * experts + i));
    scores[i] = round.F32(1 / round.F32(1 + round.F32(power)));
    biased[i] = 1 / (1 + power) + (problem.has_input(1) ? request.Load(1, i) : 0);
  }
  const std::vector<int64_t> chosen = Choose(problem, biased);
  double sum = 1e-20;
  for (const int64_t i : chosen) sum = round.F32(sum + scores[i]);
  if (!problem.GetBool("renormalize")) sum = 1;
  std::ranges::transform(chosen, out.begin(), [&](int64_t i) {
    return request.result == "ids" ? static_cast<double>(i)
                                   : round.F32(scores[i] / sum) * problem.GetFloat("scale");
  });
}

std::vector<double> Reference(const ReferenceRequest& request) {
  return ComputeRows(request, request.problem.GetInt("k"),
                     [&](int64_t row, std::span<double> out) { ComputeRow(request, row, out); });
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  // The logits are coarse, so that no choice hangs on the last bit of a sigmoid.
  const auto add = [&](const char* name, DType dtype, const Shape& shape, int64_t k,
                       int64_t groups = 1, int64_t kept = 1) -> Case& {
    const auto logits = [draw = Integers(1, -48, 32)](int64_t i) { return draw(i) / 16; };
    Case& test = AddCase(cases, name, {{"logits", {dtype, shape}, logits}}, {{"k", k}});
    if (groups == 1) return test;
    test.inputs.push_back({"bias", {kF32, {shape.back()}}, Random({.scale = 0.2F})});
    test.attrs.insert({{"groups", groups}, {"topk_groups", kept}, {"scale", 2.5}});
    return test;
  };
  for (const DType dtype : FloatDTypes()) add("deepseek", dtype, {9, 256}, 8, 8, 4);
  add("ties", kF32, {3, 5, 300}, 40).attrs["renormalize"] = false;
  add("whole_groups", kBF16, {19, 12}, 6, 4, 2).attrs["out_dtype"] = "f32";
  add("pairs", kF32, {19, 10}, 3, 5, 4).inputs[1].fill = Random({.scale = 3});
  add("one_expert", kF32, {1}, 1);
  add("most_experts", kF32, {2, 2048}, 5, 1024, 7);
  add("no_tokens", kF32, {0, 8}, 2);
  add("non_finite", kF32, {3, 3}, 2).inputs[0].fill =
      Values({1, kNaN, 2, -kInf, -kInf, -kInf, 0, kInf, -1});
  add("many_tokens", kBF16, {70001, 64}, 6, 4, 2).tier = Tier::kMedium;
  add("uneven_groups", kF32, {3, 8}, 2, 3, 1).error = "attribute 'groups' is 3";
  add("too_many_groups", kF32, {3, 8}, 2, 2, 3).error = "attribute 'topk_groups' is 3";
  add("too_many", kF32, {3, 8}, 5, 2, 1).error = "attribute 'k' is 5; expected 1 to 4";
  return cases;
}

const bool kRegistered = RegisterSuite({"topk_sigmoid", Cases, Reference});

}  // namespace
}  // namespace kernelserve::topk_sigmoid
