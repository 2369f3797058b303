#include "kernels/lib/backward/testing/sublayers.h"

#include <cmath>

#include "kernels/lib/backward/testing/tape.h"
#include "kernels/lib/pairformer/schema.h"

namespace kernelserve::backward {

std::vector<Case> SmallCasesOf(std::string_view forward) {
  std::vector<Case> cases = (*FindSuite(forward))->cases();
  std::erase_if(cases, [](const Case& test) { return test.tier != Tier::kSmall; });
  return cases;
}

std::vector<Case> WithDOut(std::vector<Case> cases) {
  for (Case& test : cases) {
    const auto first = std::ranges::find_if(
        test.inputs, [](const CaseInput& input) { return input.name == "x" || input.name == "q"; });
    test.inputs.push_back({"d_out", first->spec, Random({.seed = 100})});
    // Those of the forward operator do not count.
    std::erase_if(test.must_run, [](const std::string& kernel) {
      return kernel.find("_backward.") == std::string::npos;
    });
  }
  Case wrong = cases.front();
  wrong.name = "bad_d_out";
  wrong.inputs.back().spec.shape.back() += 1;
  wrong.error = "input 'd_out' is";
  cases.push_back(std::move(wrong));
  return cases;
}

void AddDropout(Case& test, const TensorSpec& spec) {
  test.name += StrCat("_dropout_", spec.dtype);
  test.inputs.push_back({"dropout", spec, [](int64_t i) { return i % 5 == 1 ? 0 : 1.25; }});
}

std::vector<double> GatedAttentionGradient(const ReferenceRequest& request, const Groups& groups) {
  using enum pairformer::AttentionInput;
  const Problem& problem = request.problem;
  const int64_t heads = problem.input(kBiasWeight).dim(0);
  const int64_t size = problem.input(kQWeight).dim(0) / heads;
  const auto offset = [&](int64_t head, int64_t token) {
    return (groups.row(head / heads, token) * heads + head % heads) * size;
  };
  const Tape::Heads attention = {
      .count = groups.count * heads,
      .queries = groups.tokens,
      .keys = groups.tokens,
      .size = size,
      .scale = 1 / std::sqrt(size),
      .query = offset,
      .key = offset,
      .bias =
          [&](int64_t head, int64_t query, int64_t key) {
            return groups.bias(head / heads, query, key) * heads + head % heads;
          },
      .hidden =
          [&](int64_t head, int64_t key) {
            return problem.has_input(kMask) &&
                   request.Load(kMask, groups.row(head / heads, key)) == 0;
          },
      .unmask_empty = groups.unmask_empty,
      .additive_mask = true};

  Tape tape(request, pairformer::OptionsOf(problem).product);
  Tape::Var y = tape.LayerNorm(tape.Input(kX), kNormWeight);
  Tape::Var pairs = groups.z == kX ? y : tape.LayerNorm(tape.Input(groups.z), groups.pair_norm);
  Tape::Var bias = tape.Linear(pairs, kBiasWeight);
  Tape::Var q = tape.Linear(y, kQWeight, groups.q_bias);
  Tape::Var k = tape.Linear(y, kKWeight);
  Tape::Var v = tape.Linear(y, kVWeight);
  Tape::Var logits = tape.Linear(y, kGateWeight);
  Tape::Var gated = tape.Gate(tape.Attend(q, k, v, bias, attention), logits);
  return tape.SublayerGradient(tape.Linear(gated, kToOutWeight));
}

}  // namespace kernelserve::backward
