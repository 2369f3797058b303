#include "kernels/lib/pairformer/testing/case_parts.h"
#include "kernels/lib/pairformer/testing/reference.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention {
namespace {

using enum DType;
using pairformer::AddMask;
using pairformer::Doubles;

Doubles Reference(const ReferenceRequest& request) {
  const int64_t n = request.problem.input(kX).dim(-2);
  const bool ending = request.problem.GetString("node") == "ending";
  const bool swapped = request.problem.GetBool("transpose_bias");
  // Pair [i,j] of the query's batch entry.
  const auto pair = [=](int64_t query, int64_t i, int64_t j) {
    return query / (n * n) * n * n + i * n + j;
  };
  const auto key = [=](int64_t query, int64_t k) {
    return ending ? pair(query, k, query % n) : pair(query, query / n % n, k);
  };
  const auto bias = [=](int64_t query, int64_t k) {
    const int64_t i = query / n % n;
    const int64_t j = query % n;
    if (ending) return swapped ? pair(query, i, k) : pair(query, k, i);
    return swapped ? pair(query, k, j) : pair(query, j, k);
  };
  return pairformer::GatedAttentionReference(request, {n, key, bias, kX, kNormWeight});
}

Doubles CoreReference(const ReferenceRequest& request) {
  const CoreParams p = CoreParamsOf(request.problem);
  const pairformer::Layers layers(request, p.dtype);
  return ComputeRows(request, p.head_size, [&](int64_t query, std::span<double> out) {
    const int64_t head = query / p.queries;  // Among those of all rows.
    const int64_t row = head / p.heads;
    const Doubles bias = layers.Row(
        kCoreBias, (row / p.rows * p.heads + head % p.heads) * p.queries + query % p.queries);
    std::vector<Doubles> k(p.keys);
    std::vector<Doubles> v(p.keys);
    std::vector<pairformer::Layers::Key> keys;
    for (int64_t i = 0; i < p.keys; ++i) {
      k[i] = layers.Row(kCoreK, head * p.keys + i);
      v[i] = layers.Row(kCoreV, head * p.keys + i);
      const bool hidden =
          request.problem.has_input(kCoreMask) && request.Load(kCoreMask, row * p.keys + i) == 0;
      keys.push_back({k[i], v[i], bias[i], hidden});
    }
    std::ranges::copy(layers.Attend(layers.Row(kCoreQ, query), keys, p.scale), out.begin());
  });
}

// Rows of `n` keys: some at random, some whose first keys are hidden, and some hidden whole.
Fill Ragged(int64_t n) {
  return [n, random = Integers(1, 0, 1)](int64_t i) -> double {
    const int64_t kind = i / n % 4;
    if (kind == 1) return i % n >= n - 1 - n / 8 ? 1 : 0;
    return kind == 2 || i % n == 1 ? 0 : random(i);
  };
}

// The mask of a batch whose entries have fewer and fewer tokens.
Fill Padded(int64_t n) {
  return [n](int64_t i) {
    const int64_t tokens = n - (i / (n * n) + 1) * CeilDiv(n, 5);
    return i / n % n < tokens && i % n < tokens ? 1 : 0;
  };
}

struct Recipe {
  TensorSpec x;
  int64_t heads = 4;
  int64_t head_size = 32;
  Attrs attrs = {};
  DType weights = kF32;
  Tier tier = Tier::kSmall;
};

Case& Add(std::vector<Case>& cases, std::string_view name, const Recipe& r) {
  const int64_t channels = r.x.dim(-1);
  Case& test = pairformer::StartCase(cases, StrCat(name, "_h", r.heads, "x", r.head_size),
                                     pairformer::Activations("x", r.x), r.attrs, r.tier);
  pairformer::AddNorm(test, "norm", r.weights, channels);
  pairformer::AddHeads(test, r.weights, r.heads * r.head_size, channels);
  pairformer::AddLinear(test, "bias_proj", r.weights, r.heads, channels);
  if (channels % 64 == 0) test.must_run = {"triangle_attention.sm90"};
  return test;
}

Case& AddMasked(std::vector<Case>& cases, std::string_view name, const Recipe& r, DType mask,
                Fill (*fill)(int64_t n)) {
  Case& test = Add(cases, name, r);
  AddMask(test, {mask, pairformer::Leading(r.x)}, fill(r.x.dim(-2)));
  return test;
}

// Both nodes, with both conventions for the bias.
std::vector<Attrs> Nodes() {
  return {{{"residual", true}},
          {{"transpose_bias", true}},
          {{"node", "ending"}},
          {{"node", "ending"}, {"transpose_bias", true}, {"residual", true}}};
}

void AddSmall(std::vector<Case>& cases) {
  for (Attrs attrs : Nodes()) {
    AddMasked(cases, "ragged", {{kBF16, {2, 5, 5, 16}}, 2, 8, attrs}, kBool, Ragged);
    attrs["precision"] = "exact";
    AddMasked(cases, "padded", {{kF32, {2, 6, 6, 11}}, 3, 5, attrs}, kF32, Padded);
  }
  for (const DType dtype : FloatDTypes()) {
    Add(cases, "plain", {{dtype, {7, 7, 24}}, 2, 16, {{"eps", 0.5}}, dtype});
  }
  AddMasked(cases, "model", {{kBF16, {1, 3, 3, 128}}, 4, 32, Nodes()[2]}, kI64, Ragged);
  pairformer::Remove(Add(cases, "no_bias", {{kF32, {1, 1, 1, 64}}}), "norm.bias");
  Add(cases, "empty", {{kBF16, {0, 3, 3, 16}}});
  Add(cases, "empty", {{kBF16, {0, 0, 16}}});

  Add(cases, "bad", {{kF32, {2, 3, 8}}}).error = "expected shape [B,N,N,C] or [N,N,C]";
  Case& heads = Add(cases, "bad_heads", {{kF32, {2, 2, 8}}});
  InputOf(heads, "bias_proj.weight").spec.shape[0] = 3;
  heads.error = "expected [H*D,C] with H = 3";
}

void AddModels(std::vector<Case>& cases) {
  constexpr Tier kMedium = Tier::kMedium;
  for (const Attrs& attrs : Nodes()) {
    AddMasked(cases, "padded", {{kBF16, {2, 131, 131, 128}}, 4, 32, attrs, kF32, kMedium}, kF32,
              Padded);
    AddMasked(cases, "ragged", {{kF32, {1, 200, 200, 128}}, 4, 32, attrs, kBF16, kMedium}, kBool,
              Ragged);
  }
  for (const DType dtype : {kBF16, kF32}) {
    const Attrs attrs = Nodes()[dtype == kF32 ? 0 : 2];
    Add(cases, "model", {{dtype, {1, 384, 384, 128}}, 4, 32, attrs, kF32, kMedium});
    AddMasked(cases, "template", {{dtype, {3, 77, 77, 64}}, 4, 32, attrs, kF32, kMedium}, dtype,
              Padded);
    AddMasked(cases, "template", {{dtype, {3, 77, 77, 64}}, 4, 16, attrs, kF32, kMedium}, kBool,
              Ragged);
    AddMasked(cases, "wide", {{dtype, {1, 150, 150, 256}}, 8, 32, attrs, kF32, kMedium}, kBool,
              Ragged);
    // These have fewer, and more, values in their heads than channels.
    for (const int64_t heads : {2, 6}) {
      Add(cases, "heads",
          {{dtype, {1, 40, 40, heads == 2 ? 256 : 128}}, heads, 32, attrs, kF32, kMedium});
    }
    AddMasked(cases, "sliced", {{dtype, {2, 255, 255, 128}}, 4, 32, attrs, kF32, kMedium}, kF32,
              Padded)
        .workspace_limit = 40 << 20;
  }
  Add(cases, "past_2_31", {{kBF16, {4100, 4100, 128}}, 4, 32, Nodes()[2], kF32, Tier::kLarge})
      .workspace_limit = int64_t{4} << 30;
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  AddSmall(cases);
  AddModels(cases);
  return cases;
}

// q is [B,N,H,Q,D].
Case& AddCore(std::vector<Case>& cases, std::string_view name, const TensorSpec& q, int64_t keys,
              DType bias, std::optional<DType> mask, Tier tier = Tier::kSmall) {
  Case& test = pairformer::StartCase(cases, StrCat(name, "_k", keys), {"q", q}, {}, tier);
  TensorSpec k = q;
  k.shape[3] = keys;
  test.inputs.push_back({"k", k});
  test.inputs.push_back({"v", k});
  test.inputs.push_back({"bias", {bias, {q.dim(0), 1, q.dim(2), q.dim(3), keys}}});
  if (mask) AddMask(test, {*mask, {q.dim(0), q.dim(1), 1, 1, keys}}, Ragged(keys));
  if (q.dtype != kF32 && q.dim(4) % 8 == 0) test.must_run = {"triangle_attention_core.sm90"};
  if (q.dtype == kF32 && bias == kF32 && q.dim(4) % 4 == 0)
    test.must_run = {"triangle_attention_core.simt"};
  return test;
}

// Logits whose exponentials, or their sums with v, leave the range of f32 unless they are shifted.
void AddExtremes(std::vector<Case>& cases) {
  constexpr int64_t kKeys = 70;
  const auto add = [&](std::string_view name) -> Case& {
    return AddCore(cases, name, {kBF16, {1, 4, 1, 3, 32}}, kKeys, kF32, kBool);
  };
  InputOf(add("high_bias"), "bias").fill = Integers(1, 85, 90);
  InputOf(add("low_bias"), "bias").fill = Integers(1, -90, -85);
  InputOf(add("hidden_peak"), "bias").fill = Except(Integers(1, -2, 2), {{1, 1e9}});
  InputOf(add("infinite_bias"), "bias").fill = [](int64_t i) { return i % kKeys < 50 ? -kInf : 0; };
  add("sharp").attrs["scale"] = 30.0;
  // Hopper takes the exponentials of each eight queries in different ways.
  for (const int64_t query : {0, 8}) {
    const auto with_bias = [&](const char* name, double value) {
      InputOf(AddCore(cases, StrCat(name, query), {kBF16, {1, 4, 1, 9, 8}}, 5, kF32, std::nullopt),
              "bias")
          .fill = Except(Integers(1, -2, 2), {{query * 5 + 1, value}});
    };
    with_bias("nan_bias_q", kNaN);
    with_bias("peak_q", 200);
    with_bias("pit_q", -200);
  }
  Case& huge = add("huge_values");
  InputOf(huge, "bias").fill = Integers(1, 38, 40);
  InputOf(huge, "v").fill = Random({.scale = 1e25F});

  // Only some tasks of a tiled kernel meet a peak.
  Case& peaks =
      AddCore(cases, "peaks", {kBF16, {2, 90, 4, 300, 32}}, 300, kF32, kBool, Tier::kMedium);
  InputOf(peaks, "bias").fill = [](int64_t i) {
    return static_cast<double>(i % 7 + (i / 300 % 600 < 200 ? 200 : 0));
  };
}

std::vector<Case> CoreCases() {
  std::vector<Case> cases;
  for (const DType dtype : FloatDTypes()) {
    AddCore(cases, "plain", {dtype, {1, 2, 2, 9, 32}}, 9, dtype, std::nullopt);
    AddCore(cases, "batch", {dtype, {2, 3, 1, 5, 7}}, 11, kF32, kBool);
    AddCore(cases, "long", {dtype, {1, 4, 1, 3, 32}}, 150, kBF16, dtype).attrs["scale"] = 0.001;
  }
  AddCore(cases, "one_row", {kBF16, {4, 1, 2, 9, 24}}, 9, kBF16, kF32).attrs["scale"] = 0.5;
  AddCore(cases, "tiles", {kF32, {2, 3, 1, 65, 12}}, 133, kF32, kF32);
  AddCore(cases, "one_key", {kBF16, {1, 3, 2, 2, 32}}, 1, kF32, kI32);
  AddCore(cases, "empty", {kBF16, {1, 0, 2, 3, 32}}, 3, kF32, kBool);
  AddCore(cases, "bad", {kBF16, {1, 1, 2, 3, 32}}, 0, kF32, kBool).error = "at least one key";
  Case& unshared = AddCore(cases, "bad_bias", {kBF16, {1, 2, 2, 3, 32}}, 3, kF32, kBool);
  InputOf(unshared, "bias").spec.shape[1] = 2;
  unshared.error = "expected shape [B,1,H,Q,K]";

  AddExtremes(cases);

  constexpr Tier kMedium = Tier::kMedium;
  AddCore(cases, "model", {kBF16, {1, 384, 4, 384, 32}}, 384, kF32, kBool, kMedium);
  AddCore(cases, "model", {kBF16, {1, 256, 4, 256, 32}}, 256, kBF16, std::nullopt, kMedium);
  AddCore(cases, "ragged", {kBF16, {2, 131, 4, 131, 32}}, 131, kBF16, kF32, kMedium);
  AddCore(cases, "ragged", {kF16, {2, 37, 3, 200, 16}}, 333, kF32, kBool, kMedium);
  AddCore(cases, "single", {kBF16, {3, 1, 16, 777, 24}}, 777, kBF16, kF32, kMedium);
  AddCore(cases, "single", {kF32, {3, 1, 16, 777, 24}}, 777, kF32, kF32, kMedium);
  AddCore(cases, "ragged", {kF32, {2, 131, 4, 131, 32}}, 131, kF32, kBool, kMedium);
  AddCore(cases, "sliced", {kBF16, {2, 255, 4, 255, 32}}, 255, kF32, kBool, kMedium)
      .workspace_limit = 24 << 20;
  return cases;
}

const bool kRegistered =
    RegisterSuite({.op = "triangle_attention", .cases = Cases, .reference = Reference});
const bool kCoreRegistered = RegisterSuite(
    {.op = "triangle_attention_core", .cases = CoreCases, .reference = CoreReference});

}  // namespace
}  // namespace kernelserve::triangle_attention
