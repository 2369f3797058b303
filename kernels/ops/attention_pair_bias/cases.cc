#include "kernels/lib/pairformer/testing/case_parts.h"
#include "kernels/lib/pairformer/testing/reference.h"
#include "kernels/ops/attention_pair_bias/op.h"

namespace kernelserve::attention_pair_bias {
namespace {

using enum DType;
using pairformer::Doubles;

Doubles Reference(const ReferenceRequest& request) {
  const int64_t n = request.problem.input(kX).dim(-2);
  return pairformer::GatedAttentionReference(
      request, {.keys = n,
                .key = [n](int64_t query, int64_t k) { return query / n * n + k; },
                .bias = [n](int64_t query, int64_t k) { return query * n + k; },
                .z = request.problem.op->InputIndex("z"),
                .pair_norm = kPairNormWeight,
                .q_bias = kQBias,
                .unmask_empty = request.problem.GetString("fully_masked") == "unmasked"});
}

Doubles BiasReference(const ReferenceRequest& request) {
  const BiasParams p = BiasParamsOf(request.problem);
  const pairformer::Layers layers(request, p.product);
  const Doubles weight = layers.Weight(kBiasProjWeight);
  return ComputeRows(request, p.n, [&](int64_t row, std::span<double> out) {
    const int64_t i = row % p.n;
    const int64_t first = row / (p.n * p.heads) * p.n * p.n;
    const auto begin = weight.begin() + row / p.n % p.heads * p.channels;
    const Doubles head(begin, begin + p.channels);
    for (int64_t j = 0; j < p.n; ++j) {
      const int64_t pair = first + (p.transposed ? j * p.n + i : i * p.n + j);
      out[j] = layers.Linear(head, layers.Normal(kBiasZ, pair, kBiasNormWeight))[0];
    }
  });
}

struct Recipe {
  TensorSpec x;
  DType z = kBF16;
  int64_t pair_channels = 0;
  int64_t heads = 0;
  int64_t head_size = 0;
  Attrs attrs = {};
  std::optional<DType> mask = std::nullopt;
  Tier tier = Tier::kSmall;
};

Case& Add(std::vector<Case>& cases, std::string_view name, const Recipe& r) {
  const int64_t n = r.x.dim(-2);
  const int64_t width = r.heads * r.head_size;
  Case& test = pairformer::StartCase(cases, StrCat(name, "_z_", r.z, "_", r.pair_channels),
                                     pairformer::Activations("x", r.x), r.attrs, r.tier);
  TensorSpec z = {r.z, pairformer::Leading(r.x)};
  z.shape.insert(z.shape.end(), {n, r.pair_channels});
  test.inputs.push_back(pairformer::Activations("z", z));
  pairformer::AddNorm(test, "norm", r.x.dtype, r.x.dim(-1));
  pairformer::AddNorm(test, "pair_norm", kF32, r.pair_channels);
  pairformer::AddHeads(test, r.x.dtype, width, r.x.dim(-1));
  pairformer::AddLinear(test, "bias_proj", kF32, r.heads, r.pair_channels);
  test.inputs.push_back({"q_proj.bias", {kF32, {width}}});
  if (r.x.dtype != kF16 && r.head_size % 8 == 0 && !r.attrs.contains("precision")) {
    test.must_run = {"attention_pair_bias.sm90"};
  }
  if (r.mask) {
    // The second entry of a batch is all padding.
    pairformer::AddMask(test, {*r.mask, pairformer::Leading(r.x)},
                        [n](int64_t i) { return i / n != 1 && i % n < n - n / 4 ? 1 : 0; });
  }
  return test;
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  const Attrs residual = {{"residual", true}};
  const Attrs boltz = {{"precision", "exact"}, {"fully_masked", "unmasked"}};
  for (const DType dtype : FloatDTypes()) {
    Add(cases, "plain", {{dtype, {9, 24}}, dtype, 16, 2, 24, {{"eps", 0.5}}});
    Add(cases, "padded", {{dtype, {3, 5, 16}}, kBF16, 64, 3, 8, residual, dtype});
    Add(cases, "odd", {{dtype, {3, 7, 13}}, kF32, 5, 3, 5, boltz, kBool});
  }
  Case& bare = Add(cases, "bare", {{kBF16, {1, 6, 16}}, kF32, 8, 2, 8});
  for (const char* input : {"norm.weight", "norm.bias", "pair_norm.bias", "q_proj.bias"}) {
    pairformer::Remove(bare, input);
  }
  Add(cases, "empty", {{kBF16, {2, 0, 16}}, kBF16, 8, 2, 8});
  Case& lone = Add(cases, "bad_norm", {{kBF16, {2, 16}}, kBF16, 8, 2, 8});
  pairformer::Remove(lone, "norm.weight");
  lone.error = "input 'norm.bias' needs input 'norm.weight'";
  Case& other = Add(cases, "bad_z", {{kBF16, {2, 16}}, kBF16, 8, 2, 8});
  InputOf(other, "z").spec.shape = {3, 3, 8};
  other.error = "as 'z' is bf16[3,3,8]";

  for (const Attrs& attrs : {residual, boltz}) {
    Add(cases, "model", {{kF32, {1, 384, 384}}, kBF16, 128, 16, 24, attrs, kF32, Tier::kMedium});
    Add(cases, "model", {{kBF16, {3, 131, 384}}, kF32, 256, 16, 24, attrs, kBool, Tier::kMedium});
  }
  return cases;
}

// Replaces z, and what projects it, by a bias.
Case& AddGated(std::vector<Case>& cases, std::string_view name, const Recipe& r) {
  Case& test = Add(cases, name, r);
  for (const char* input : {"z", "pair_norm.weight", "pair_norm.bias", "bias_proj.weight"}) {
    pairformer::Remove(test, input);
  }
  TensorSpec bias = {r.z, pairformer::Leading(r.x, 2)};
  bias.shape.insert(bias.shape.end(), {r.heads, r.x.dim(-2), r.x.dim(-2)});
  test.inputs.push_back({"bias", bias});
  if (r.z != kBF16) test.must_run.clear();
  if (!test.must_run.empty()) test.must_run = {"gated_attention.sm90"};
  return test;
}

std::vector<Case> GatedCases() {
  std::vector<Case> cases;
  const Attrs residual = {{"residual", true}};
  const Attrs unmasked = {{"fully_masked", "unmasked"}};
  AddGated(cases, "plain", {{kF16, {9, 24}}, kF32, 1, 2, 24});
  AddGated(cases, "padded", {{kF32, {3, 8, 16}}, kBF16, 1, 3, 8, residual, kBool});
  AddGated(cases, "padded", {{kBF16, {2, 5, 16}}, kBF16, 1, 1, 32, unmasked, kF32});
  AddGated(cases, "odd", {{kF32, {3, 7, 13}}, kF32, 1, 3, 5, {{"precision", "exact"}}, kI32});
  InputOf(AddGated(cases, "infinite_bias", {{kBF16, {70, 8}}, kBF16, 1, 1, 16}), "bias").fill =
      [](int64_t i) { return i % 70 < 66 ? -kInf : static_cast<double>(i % 3); };
  Case& oblong = AddGated(cases, "bad_bias", {{kBF16, {2, 16}}, kBF16, 1, 2, 8});
  InputOf(oblong, "bias").spec.shape = {2, 2, 3};
  oblong.error = "expected shape [B,H,N,N] or [H,N,N]";
  for (const int64_t n : {333, 520}) {
    AddGated(cases, "model",
             {{kF32, {2, n, 384}}, kBF16, 1, 16, 24, residual, kF32, Tier::kMedium});
  }
  return cases;
}

Case& AddBias(std::vector<Case>& cases, std::string_view name, const TensorSpec& z, int64_t heads,
              const Attrs& attrs = {}, Tier tier = Tier::kSmall) {
  Case& test = pairformer::StartCase(cases, StrCat(name, "_h", heads),
                                     pairformer::Activations("z", z), attrs, tier);
  pairformer::AddNorm(test, "norm", z.dtype, z.dim(-1));
  pairformer::AddLinear(test, "proj", z.dtype, heads, z.dim(-1));
  if (pairformer::FitsPairRows(z)) test.must_run = {"pair_bias.sm90"};
  return test;
}

std::vector<Case> BiasCases() {
  std::vector<Case> cases;
  const Attrs transpose = {{"transpose", true}};
  for (const DType dtype : FloatDTypes()) {
    AddBias(cases, "plain", {dtype, {2, 5, 5, 64}}, 4);
    AddBias(cases, "odd", {dtype, {7, 7, 13}}, 3, {{"precision", "exact"}, {"transpose", true}});
  }
  AddBias(cases, "plain", {kBF16, {2, 3, 3, 128}}, 16, {{"out_dtype", "f32"}, {"transpose", true}});
  pairformer::Remove(AddBias(cases, "no_bias", {kF32, {3, 3, 256}}, 19, {{"eps", 0.5}}),
                     "norm.bias");
  AddBias(cases, "far_mean", {kF32, {5, 5, 64}}, 4).inputs[0].fill = Random({.offset = 1000});
  AddBias(cases, "nan", {kBF16, {5, 5, 64}}, 4).inputs[0].fill = Except(Random({}), {{130, kNaN}});
  AddBias(cases, "sliced", {kF32, {2, 23, 23, 24}}, 3, transpose).workspace_limit = 40'000;
  AddBias(cases, "empty", {kBF16, {2, 2, 64}}, 0);
  AddBias(cases, "bad", {kBF16, {2, 3, 64}}, 4).error = "expected shape [B,N,N,C] or [N,N,C]";

  for (const int64_t c : {64, 128, 256}) {
    for (const DType dtype : {kBF16, kF32}) {
      AddBias(cases, "model", {dtype, {1, 384, 384, c}}, 16, {{"out_dtype", "bf16"}},
              Tier::kMedium);
      AddBias(cases, "exact", {dtype, {2, 131, 131, c}}, c == 64 ? 7 : 16,
              {{"precision", "exact"}, {"out_dtype", "f32"}}, Tier::kMedium);
      AddBias(cases, "ragged", {dtype, {3, 131, 131, c}}, c / 32, transpose, Tier::kMedium);
    }
  }
  AddBias(cases, "sliced", {kF16, {2, 255, 255, 128}}, 4, transpose, Tier::kMedium)
      .workspace_limit = 16 << 20;
  AddBias(cases, "past_2_31", {kBF16, {4100, 4100, 128}}, 16, {}, Tier::kLarge);
  return cases;
}

const bool kRegistered =
    RegisterSuite({.op = "attention_pair_bias", .cases = Cases, .reference = Reference});
const bool kGatedRegistered =
    RegisterSuite({.op = "gated_attention", .cases = GatedCases, .reference = Reference});
const bool kBiasRegistered =
    RegisterSuite({.op = "pair_bias", .cases = BiasCases, .reference = BiasReference});

}  // namespace
}  // namespace kernelserve::attention_pair_bias
