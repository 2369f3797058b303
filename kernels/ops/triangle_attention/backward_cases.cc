#include <limits>

#include "kernels/lib/backward/testing/sublayers.h"
#include "kernels/lib/backward/testing/tape.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention {
namespace {

using backward::Tape;
using enum DType;

std::vector<double> Gradient(const ReferenceRequest& request) {
  const Params p = ParamsOf(request.problem);
  const bool swapped = request.problem.GetBool("transpose_bias");
  // Pair [i,j] of a group's batch entry. A group is a row of the pairs, or a column.
  const auto pair = [n = p.n](int64_t group, int64_t i, int64_t j) {
    return group / n * n * n + i * n + j;
  };
  const auto row = [&](int64_t group, int64_t token) {
    return p.ending ? pair(group, token, group % p.n) : pair(group, group % p.n, token);
  };
  const auto bias = [&](int64_t group, int64_t query, int64_t key) {
    return p.ending == swapped ? pair(group, query, key) : pair(group, key, query);
  };
  return backward::GatedAttentionGradient(request,
                                          {p.batch * p.n, p.n, row, bias, kX, kNormWeight});
}

std::vector<double> CoreGradient(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const CoreParams p = CoreParamsOf(problem);
  const Tape::Heads heads = {
      .count = p.batch * p.rows * p.heads,
      .queries = p.queries,
      .keys = p.keys,
      .size = p.head_size,
      .scale = p.scale,
      .query = [&](int64_t head, int64_t i) { return (head * p.queries + i) * p.head_size; },
      .key = [&](int64_t head, int64_t j) { return (head * p.keys + j) * p.head_size; },
      .bias =
          [&](int64_t head, int64_t i, int64_t j) {
            const int64_t shared = head / (p.rows * p.heads) * p.heads + head % p.heads;
            return (shared * p.queries + i) * p.keys + j;
          },
      .hidden =
          [&](int64_t head, int64_t j) {
            return problem.has_input(kCoreMask) &&
                   request.Load(kCoreMask, head / p.heads * p.keys + j) == 0;
          }};
  Tape tape(request, p.dtype);
  tape.Seed(tape.Attend(tape.Input(kCoreQ), tape.Input(kCoreK), tape.Input(kCoreV),
                        tape.Input(kCoreBias), heads),
            problem.op->InputIndex("d_out"));
  tape.PlayBackwards();
  return tape.Rows(tape.Input(problem.op->OutputIndex(request.result))->gradient);
}

std::vector<Case> Cases() {
  std::vector<Case> cases = backward::SmallCasesOf("triangle_attention");
  const auto add = [&](const char* name, const TensorSpec& x, int64_t heads, int64_t head_size,
                       const Attrs& attrs, Tier tier) -> Case& {
    Case& test = pairformer::StartCase(cases, name, pairformer::Activations("x", x), attrs, tier);
    pairformer::AddNorm(test, "norm", kF32, x.dim(-1));
    pairformer::AddHeads(test, kF32, heads * head_size, x.dim(-1));
    pairformer::AddLinear(test, "bias_proj", kF32, heads, x.dim(-1));
    pairformer::AddMask(test, {kBool, pairformer::Leading(x)}, Integers(1, 0, 1));
    if (x.dtype != kF32) {
      test.must_run = {"triangle_attention_backward.sm80", "triangle_attention_backward.mfma"};
    }
    if (x.dim(-1) == 128) {
      test.must_run.insert(test.must_run.end(), {"triangle_attention_backward.sm90",
                                                 "triangle_attention_backward.sm90_composed"});
    }
    return test;
  };
  for (const char* node : {"starting", "ending"}) {
    add("sliced", {kF32, {2, 7, 7, 8}}, 2, 4, {{"node", node}, {"precision", "exact"}},
        Tier::kSmall)
        .workspace_limit = 50'000;
    add("rows", {kBF16, {1, 35, 35, 128}}, 4, 32, {{"node", node}}, Tier::kMedium);
    Case& padded =
        add("padded", {kF32, {2, 19, 19, 128}}, 8, 16,
            {{"node", node}, {"transpose_bias", true}, {"residual", true}}, Tier::kMedium);
    InputOf(padded, "mask").fill = [](int64_t i) {
      return i / 19 % 19 < 14 && i % 19 < 17 ? 1 : 0;
    };
    backward::AddDropout(padded, {kF32, {2, 1, 19, 1}});
  }
  backward::AddDropout(add("dropped", {kF32, {4, 4, 8}}, 2, 4,
                           {{"node", "ending"}, {"precision", "exact"}}, Tier::kSmall),
                       {kBF16, {4, 8}});
  return backward::WithDOut(std::move(cases));
}

std::vector<Case> CoreCases() {
  std::vector<Case> cases = backward::SmallCasesOf("triangle_attention_core");
  const auto add = [&](const char* name, const TensorSpec& q, int64_t keys, Tier tier) -> Case& {
    Case& test = pairformer::StartCase(cases, name, {"q", q}, {}, tier);
    const TensorSpec k = {q.dtype, {q.dim(0), q.dim(1), q.dim(2), keys, q.dim(4)}};
    test.inputs.push_back({"k", k});
    test.inputs.push_back({"v", k});
    test.inputs.push_back({"bias", {kF32, {q.dim(0), 1, q.dim(2), q.dim(3), keys}}});
    pairformer::AddMask(test, {kBool, {q.dim(0), q.dim(1), 1, 1, keys}}, Integers(1, 0, 1));
    if (q.dtype != kF32) {
      test.must_run = {"triangle_attention_core_backward.sm80",
                       "triangle_attention_core_backward.mfma"};
    }
    if (q.dtype == kBF16) test.must_run.emplace_back("triangle_attention_core_backward.sm90");
    return test;
  };
  add("sliced", {kF32, {2, 5, 2, 6, 4}}, 7, Tier::kSmall).workspace_limit = 14'000;
  add("tiles", {kBF16, {2, 2, 1, 70, 24}}, 131, Tier::kSmall);
  add("tiles", {kF16, {1, 3, 2, 131, 8}}, 70, Tier::kSmall);
  add("no_queries", {kF32, {1, 2, 2, 0, 4}}, 3, Tier::kSmall);
  add("rows", {kBF16, {2, 5, 1, 140, 32}}, 261, Tier::kMedium);
  // Several tasks for each of Hopper's blocks.
  add("tasks", {kBF16, {3, 101, 4, 35, 8}}, 9, Tier::kMedium);
  // The softmax's shift would swamp its sum in f32.
  InputOf(add("lowest_bias", {kBF16, {1, 2, 1, 3, 32}}, 5, Tier::kSmall), "bias").fill =
      [](int64_t i) { return i < 5 ? std::numeric_limits<float>::lowest() / 2 : 1; };
  add("rows", {kF16, {1, 6, 2, 128, 16}}, 128, Tier::kMedium);
  return backward::WithDOut(std::move(cases));
}

const bool kRegistered =
    RegisterSuite({.op = "triangle_attention_backward", .cases = Cases, .reference = Gradient}) &&
    RegisterSuite(
        {.op = "triangle_attention_core_backward", .cases = CoreCases, .reference = CoreGradient});

}  // namespace
}  // namespace kernelserve::triangle_attention
