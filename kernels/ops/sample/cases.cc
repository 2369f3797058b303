#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::sample {
namespace {

using enum DType;

// Sorts the whole row, filters it as transformers does, and adds Gumbel noise to what is left.
int64_t DrawnToken(const ReferenceRequest& request, int64_t row) {
  const Problem& problem = request.problem;
  const auto setting = [&](const char* name, double usual) {
    const int input = problem.op->InputIndex(name);
    if (problem.has_input(input)) return request.Load(input, row % problem.input(input).elements());
    if (!problem.has_attr(name)) return usual;
    return name == std::string("top_k") ? static_cast<double>(problem.GetInt(name))
                                        : problem.GetFloat(name);
  };
  std::vector<double> x(problem.input(0).dim(-1));
  for (int64_t i = 0; i < std::ssize(x); ++i) x[i] = request.Load(0, row * std::ssize(x) + i);
  std::vector<int64_t> tokens(x.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::stable_sort(tokens, [&](int64_t a, int64_t b) { return x[a] > x[b]; });
  const double temperature = setting("temperature", 1);
  if (temperature == 0) return tokens[0];
  const double greatest = x[tokens[0]];
  for (double& logit : x) logit = (logit - greatest) / temperature;

  if (const double k = setting("top_k", 0); k > 0 && k < static_cast<double>(x.size())) {
    const double least = x[tokens[static_cast<size_t>(k) - 1]];
    std::erase_if(tokens, [&](int64_t token) { return x[token] < least; });
  }
  double total = 0;
  for (const int64_t token : tokens) total += std::exp(x[token]);
  const double may_drop = (1 - setting("top_p", 1)) * total;
  for (double dropped = 0; tokens.size() > 1; tokens.pop_back()) {
    dropped += std::exp(x[tokens.back()]);
    if (dropped > may_drop) break;
  }

  const auto seed = static_cast<int64_t>(setting("seed", 0));
  const uint64_t stream = RandomBits(RandomBits(seed, static_cast<int64_t>(setting("offset", 0))),
                                     problem.input(1).elements() == 1 ? row : 0);
  return std::ranges::max(tokens, {}, [&](int64_t token) {
    const double uniform = static_cast<double>(RandomBits(stream, token)) * 0x1p-64;
    return x[token] - std::log(-std::log1p(-uniform));
  });
}

std::vector<double> Reference(const ReferenceRequest& request) {
  return ComputeElements(
      request, [&](int64_t row) { return static_cast<double>(DrawnToken(request, row)); });
}

Case& Add(std::vector<Case>& cases, std::string_view name, DType dtype, const Shape& shape,
          Attrs attrs = {}, const Fill& fill = nullptr) {
  return AddCase(cases, name, {{"logits", {dtype, shape}, fill}, {"seed", {kI64, {}}, Constant(7)}},
                 std::move(attrs));
}

void AddFilters(std::vector<Case>& cases, int64_t rows, int64_t length, Tier tier) {
  const auto add = [&](const char* name, DType dtype, Attrs attrs,
                       const Fill& fill = nullptr) -> Case& {
    Case& test = Add(cases, name, dtype, {rows, length}, std::move(attrs), fill);
    test.tier = tier;
    return test;
  };
  const Attrs both = {{"temperature", 0.7}, {"top_k", 50}, {"top_p", 0.9}};
  add("plain", kF32, {});
  add("greedy", kBF16, {{"temperature", 0.0}});
  add("cold", kF32, {{"temperature", 1e-42}, {"top_p", 0.5}});
  add("hot", kF16, {{"temperature", 1e4}, {"top_k", 3}});
  add("top_k", kBF16, {{"top_k", 5}});
  add("top_p", kF32, {{"top_p", 0.3}, {"out_dtype", "i32"}});
  add("both", kF16, both);
  add("peaked", kBF16, both, Random({.scale = 9}));
  add("large_k", kF32, {{"top_k", length / 2}, {"top_p", 0.4}});
  add("vast_k", kF32, {{"top_k", int64_t{1} << 40}, {"top_p", 0.6}});
  add("least_p", kBF16, {{"top_p", 0.0}}, Integers(1, 0, 9));
  add("tied_k", kF32, {{"top_k", 2}}, Integers(1, 0, 9));
  add("all_equal", kBF16, {{"top_p", 0.125}}, Constant(-3));
  add("masked", kF32, both, [](int64_t i) { return i % 29 == 0 ? i % 5 : -kInf; });
  add("huge_logits", kF32, both, Random({.scale = 1e37F}));
  Case& per_row = add("per_row", kBF16, {});
  const auto cycle = [](const std::vector<double>& values) {
    return [values](int64_t i) { return values[i % values.size()]; };
  };
  per_row.inputs[1] = {"seed", {kI64, {rows}}, Integers(1, -(int64_t{1} << 50), int64_t{1} << 50)};
  per_row.inputs.push_back({"offset", {kI32, {rows, 1}}, Integers(2, -1, 9000)});
  per_row.inputs.push_back({"temperature", {kF32, {rows}}, cycle({1, 0.5, 2, 1, 0})});
  per_row.inputs.push_back({"top_k", {kI32, {rows}}, cycle({0, 0, 7, 1})});
  per_row.inputs.push_back({"top_p", {kF32, {rows}}, cycle({1, 0.25, 0.75})});
}

void AddErrors(std::vector<Case>& cases, int64_t length) {
  const auto add = [&](const char* name, const char* error, const Fill& fill = nullptr) -> Case& {
    Case& test = Add(cases, name, kF32, {3, length}, {}, fill);
    test.error = error;
    return test;
  };
  add("nan", "holds NaN or +inf for token 4 in row 2",
      Except(Random({}), {{2 * length + 4, kNaN}}));
  add("inf", "holds NaN or +inf for token 0 in row 1", Except(Random({}), {{length, kInf}}));
  add("all_masked", "has only -inf in row 2",
      [=](int64_t i) { return i < 2 * length ? 0 : -kInf; });
  add("bad_temperature", "input 'temperature' holds -0.5 for row 1")
      .inputs.push_back({"temperature", {kF32, {3}}, Values({1, -0.5, 1})});
  add("bad_top_k", "input 'top_k' holds -1 for row 2")
      .inputs.push_back({"top_k", {kI64, {3}}, Values({1, 0, -1})});
  add("bad_top_p", "input 'top_p' holds nan for row 0")
      .inputs.push_back({"top_p", {kF32, {3}}, Values({kNaN, 0, 1})});
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  AddFilters(cases, 30, 101, Tier::kSmall);
  AddFilters(cases, 12, 2500, Tier::kSmall);
  AddFilters(cases, 32, 128'256, Tier::kMedium);
  for (const int64_t length : {9, 1025}) AddErrors(cases, length);
  // Rows with enough splits for their maxima to set the bins' width. In the second, all else is
  // deeper.
  const Fill spikes = [noise = Random({})](int64_t i) {
    return noise(i) / 100 - (i % 500 == 0 ? 0 : 3);
  };
  for (const Attrs& attrs :
       {Attrs{{"top_k", 9}, {"top_p", 0.5}}, {{"top_k", 99}}, {{"top_p", 0.25}}}) {
    Add(cases, StrCat("flat_", cases.size()), kF32, {3, 17'000}, attrs, Random({.scale = 1e-3F}));
    Add(cases, StrCat("spikes_", cases.size()), kF32, {3, 17'000}, attrs, spikes);
  }
  Add(cases, "one_token", kF32, {5, 1}, {{"top_k", 3}, {"top_p", 0.5}});
  Add(cases, "one_row", kBF16, {1024});
  Add(cases, "no_rows", kF32, {0, 2000});
  Add(cases, "slabs", kF32, {3, 3, 1100}, {{"top_p", 0.5}}).workspace_limit = 90'000;
  Add(cases, "no_tokens", kF32, {3, 0}).error = "expected [...,V] with V from 1";
  Add(cases, "bad_attribute", kF32, {3, 9}, {{"top_p", 1.5}}).error = "attribute 'top_p' is 1.5";
  Case& twice = Add(cases, "twice", kF32, {3, 9}, {{"top_k", 2}});
  twice.inputs.push_back({"top_k", {kI32, {}}});
  twice.error = "'top_k' is given as an input and as an attribute";
  Case& seeds = Add(cases, "too_few_seeds", kF32, {3, 9});
  seeds.inputs[1].spec.shape = {2};
  seeds.error = "expected one element, or one for each row: [3]";
  Add(cases, "long_batch", kF32, {7001, 10, 20}, {{"top_k", 4}}).tier = Tier::kMedium;
  Add(cases, "long_offsets", kBF16, {65'539, 1, 32'771}, {{"top_k", 40}}).tier = Tier::kLarge;
  return cases;
}

const bool kRegistered = RegisterSuite({"sample", Cases, Reference});

}  // namespace
}  // namespace kernelserve::sample
