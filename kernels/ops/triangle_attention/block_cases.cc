#include <numeric>

#include "kernels/lib/pairformer/testing/case_parts.h"
#include "kernels/ops/triangle_attention/block.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention {
namespace {

// Each part's own reference, on the result of the one before it.
std::vector<double> BlockReference(const ReferenceRequest& request) {
  const BlockParts parts = *PartsOf(request.problem);
  const TensorSpec& given = request.problem.input(kX);
  const int64_t n = given.dim(-2);
  const int64_t channels = given.dim(-1);
  HostTensor between(
      {request.arithmetic == Arithmetic::kPlain ? given.dtype : DType::kF32, given.shape});
  const auto run = [&](const pairformer::Part& part, std::span<const int64_t> rows) {
    Problem problem = part.problem;
    std::vector<const void*> inputs;
    for (const int source : part.sources) {
      inputs.push_back(source < 0 ? nullptr : request.inputs[source]);
    }
    if (&part != &parts.starting) {
      problem.inputs[0] = between.spec();
      inputs[0] = between.data();
    }
    return (*FindSuite(problem.op->name))
        ->reference({problem, inputs, request.arithmetic, "out", rows});
  };
  const auto update = [&](const pairformer::Part& part, std::span<const int64_t> rows) {
    const std::vector<double> values = run(part, rows);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      StoreElement(between.data(), between.spec().dtype,
                   rows[i / channels] * channels + i % channels, values[i]);
    }
  };
  if (request.rows.empty()) return {};
  // Only some batch entries may be asked for.
  const int64_t batch = given.elements() / channels / (n * n);
  const int64_t rows_of_entry =
      ResultSpec(request).elements() / RowLength(ResultSpec(request)) / batch;
  std::vector<bool> asked(batch);
  for (const int64_t row : request.rows) asked[row / rows_of_entry] = true;
  std::vector<int64_t> all(batch * n * n);
  std::iota(all.begin(), all.end(), 0);
  std::erase_if(all, [&](int64_t pair) { return !asked[pair / (n * n)]; });
  update(parts.starting, all);
  if (request.result == "out") {
    update(parts.ending, request.rows);
    return run(parts.transition, request.rows);
  }
  const int64_t heads = request.problem.output(kBlockBias).dim(-3);
  std::vector<bool> wanted(batch * n);
  for (const int64_t row : request.rows) wanted[row / (heads * n) * n + row % n] = true;
  std::vector<int64_t> pairs = all;
  std::erase_if(pairs, [&](int64_t pair) { return !wanted[pair / n]; });
  update(parts.ending, pairs);
  update(parts.transition, pairs);
  return run(parts.pair_bias.value(), request.rows);
}

struct BlockRecipe {
  TensorSpec x;
  Attrs attrs = {};
  int64_t bias_heads = 0;
  int64_t inner = 512;
  int64_t heads = 4;
  int64_t head_size = 32;
};

Case& AddBlock(std::vector<Case>& cases, std::string_view name, const BlockRecipe& r,
               Tier tier = Tier::kSmall) {
  const int64_t c = r.x.dim(-1);
  Case& test = pairformer::StartCase(cases, StrCat(name, "_bias", r.bias_heads),
                                     pairformer::Activations("x", r.x), r.attrs, tier);
  const auto add_part = [&](std::string_view prefix, const auto& add_layers) {
    const size_t first = test.inputs.size();
    pairformer::AddNorm(test, "norm", r.x.dtype, c);
    add_layers();
    for (CaseInput& input : std::span(test.inputs).subspan(first)) {
      input.name = StrCat(prefix, ".", input.name);
    }
  };
  for (const char* node : {"starting", "ending"}) {
    add_part(node, [&] {
      pairformer::AddHeads(test, DType::kF32, r.heads * r.head_size, c);
      pairformer::AddLinear(test, "bias_proj", DType::kF32, r.heads, c);
    });
  }
  add_part("transition", [&] {
    pairformer::AddLinear(test, "gate_proj", r.x.dtype, r.inner, c);
    pairformer::AddLinear(test, "up_proj", r.x.dtype, r.inner, c);
    pairformer::AddLinear(test, "down_proj", r.x.dtype, c, r.inner);
  });
  if (r.bias_heads > 0) {
    add_part("pair_bias", [&] { pairformer::AddLinear(test, "proj", r.x.dtype, r.bias_heads, c); });
    test.outputs = {"bias"};
  }
  if (c == 128) test.must_run = {"triangle_attention_block.sm90"};
  return test;
}

// Some rows and columns are hidden whole, and other pairs at random.
Case& WithHoles(Case& test, DType dtype) {
  const TensorSpec mask = {dtype, pairformer::Leading(test.inputs[0].spec)};
  pairformer::AddMask(test, mask, [n = mask.dim(-1), random = Integers(1, 0, 3)](int64_t i) {
    return i / n % n % 7 != 2 && i % n % 9 != 3 && random(i) != 0 ? 1 : 0;
  });
  return test;
}

std::vector<Case> BlockCases() {
  using enum DType;
  std::vector<Case> cases;
  const Attrs openfold = {{"transpose_bias", true}, {"mask_transition", true}};
  const Attrs exact = {{"precision", "exact"}, {"eps", 0.5}};
  WithHoles(AddBlock(cases, "holes", {{kBF16, {2, 5, 5, 16}}, openfold, 3, 24, 2, 8}), kBool);
  WithHoles(AddBlock(cases, "holes", {{kF32, {6, 6, 11}}, exact, 2, 7, 3, 5}), kF32);
  AddBlock(cases, "plain", {{kF16, {4, 4, 16}}, {}, 0, 16, 2, 8});
  AddBlock(cases, "unwanted", {{kF32, {2, 2, 8}}, {}, 2, 8, 1, 8}).outputs = {};
  AddBlock(cases, "empty", {{kBF16, {0, 3, 3, 16}}, {}, 2, 16, 2, 8});
  WithHoles(AddBlock(cases, "model", {{kBF16, {1, 3, 3, 128}}, openfold, 16, 40}), kI64);

  const BlockRecipe tiny = {{kF32, {2, 2, 8}}, {}, 2, 8, 1, 8};
  Case& narrow = AddBlock(cases, "bad_ending", tiny);
  InputOf(narrow, "ending.norm.weight").spec.shape = {7};
  narrow.error = "in its part 'ending'";
  Case& partial = AddBlock(cases, "bad_bias", tiny);
  pairformer::Remove(partial, "pair_bias.proj.weight");
  partial.error = "in its part 'pair_bias'";

  constexpr Tier kMedium = Tier::kMedium;
  WithHoles(AddBlock(cases, "holes", {{kBF16, {2, 43, 43, 128}}, {}, 16}, kMedium), kBool);
  WithHoles(AddBlock(cases, "holes", {{kF32, {1, 67, 67, 128}}, openfold, 5}, kMedium), kF32);
  Case& turns = AddBlock(cases, "turns", {{kBF16, {9, 24, 24, 128}}, {}, 16, 64}, kMedium);
  pairformer::Remove(turns, "ending.norm.bias");
  turns.workspace_limit = 4 << 20;
  // Each warpgroup of a Hopper card has more than one tile.
  AddBlock(cases, "rounds", {{kBF16, {330, 9, 9, 128}}}, kMedium);
  AddBlock(cases, "template", {{kBF16, {1, 40, 40, 64}}, {}, 0, 128, 4, 16}, kMedium);
  return cases;
}

const bool kBlockSuiteRegistered = RegisterSuite(
    {.op = "triangle_attention_block", .cases = BlockCases, .reference = BlockReference});

}  // namespace
}  // namespace kernelserve::triangle_attention
