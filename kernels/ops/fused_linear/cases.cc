#include <algorithm>
#include <cmath>

#include "kernels/harness/reference_tools.h"
#include "kernels/harness/rng.h"
#include "kernels/ops/fused_linear/op.h"
#include "kernels/ops/gemm/reference.h"

namespace kernelserve::fused_linear {
namespace {

using enum DType;

// The options of a case, as bits.
constexpr unsigned kBiased = 1;
constexpr unsigned kNormed = 2;
constexpr unsigned kAdded = 4;
constexpr unsigned kGated = 8;
constexpr unsigned kAll = 15;

struct Linear {
  DType dtype = kBF16;
  int64_t rows = 0;
  int64_t n = 0;
  int64_t k = 0;
  unsigned options = 0;
  Attrs attrs = {};
  Tier tier = Tier::kSmall;
};

Case& Add(std::vector<Case>& cases, std::string_view name, const Linear& l) {
  const int64_t weight_rows = (l.options & kGated) != 0 ? 2 * l.n : l.n;
  const float scale = 1 / std::sqrt(static_cast<float>(std::max<int64_t>(l.k, 1)));
  Case& test = cases.emplace_back(Case{
      .name = StrCat(name, "_", l.dtype, "_", l.rows, "x", l.n, "x", l.k),
      .inputs = {{"x", {l.dtype, {l.rows, l.k}}},
                 {"weight", {l.dtype, {weight_rows, l.k}}, Pooled({.scale = scale, .seed = 1})}},
      .attrs = l.attrs,
      .tier = l.tier});
  const auto add = [&](unsigned option, const char* input, const Shape& shape, Fill fill) {
    if ((l.options & option) == 0) return;
    test.name += StrCat("_", input);
    test.inputs.push_back({input, {l.dtype, shape}, std::move(fill)});
  };
  add(kBiased, "bias", {weight_rows}, nullptr);
  add(kNormed, "norm_weight", {l.k}, Random({.scale = 0.3F, .offset = 1, .seed = 2}));
  add(kAdded, "residual", {l.rows, l.n}, nullptr);
  if ((l.options & kNormed) != 0) {
    // Each row has a size of its own, so that another row's norm gives a wrong result.
    test.inputs[kX].fill = [k = l.k, normal = Pooled({.seed = 3})](int64_t i) {
      return normal(i) * static_cast<double>(1 + i / k % 7) / 2;
    };
  }
  if ((l.options & kGated) != 0) test.attrs.insert({"gate", "silu"});
  if (l.dtype != kF32 && !l.attrs.contains("out_dtype") && l.rows * l.n * l.k > 0 && l.n % 8 == 0 &&
      l.k % 8 == 0 && (l.options & (kGated | kAdded)) != (kGated | kAdded)) {
    test.must_run.emplace_back("fused_linear.sm90");
  }
  if (l.dtype != kF32 && l.rows * l.n * l.k > 0 && l.rows <= 64 && l.k % 64 == 0 &&
      (!l.attrs.contains("out_dtype") || (l.options & kGated) == 0))
    test.must_run.emplace_back("fused_linear.sm90_few_rows");
  for (const auto& [attr, value] : test.attrs) {
    const auto* text = std::get_if<std::string>(&value);
    test.name += StrCat("_", text != nullptr ? *text : attr);
  }
  return test;
}

void AddOptions(std::vector<Case>& cases) {
  for (unsigned options = 0; options <= kAll; ++options) {
    Add(cases, "options", {options % 3 == 0 ? kF16 : kBF16, 7, 72, 64, options});
    Add(cases, "options", {options % 3 == 1 ? kF16 : kBF16, 67, 40, 72, options});
  }
  for (const int64_t rows : {2, 70}) {
    for (const DType dtype : FloatDTypes()) {
      Add(cases, "gate", {dtype, rows, 72, 64, kGated | kBiased, {{"gate", "gelu"}}});
      Add(cases, "gate", {dtype, rows, 72, 64, kAll, {{"gate", "gelu_tanh"}}});
      const Attrs other = {{"out_dtype", dtype == kF32 ? "bf16" : "f32"}};
      for (const unsigned options : {kNormed, kAdded, kAll}) {
        Add(cases, "out", {dtype, rows, 40, 64, options, other});
      }
    }
    Add(cases, "out", {kF16, rows, 72, 40, kGated, {{"out_dtype", "bf16"}}});
    Add(cases, "norm", {kBF16, rows, 40, 64, kNormed, {{"eps", 0.5}}});
  }
}

void AddShapes(std::vector<Case>& cases) {
  for (const int64_t rows : {1, 2, 8, 9, 16, 17, 32, 33, 64, 65}) {
    Add(cases, "rows", {kBF16, rows, 37, 64, kNormed | kGated});
    Add(cases, "rows", {kF16, rows, 35, 192, kBiased | kAdded});
  }
  for (const unsigned options : {0U, kAll}) {
    Add(cases, "wide", {kBF16, 130, 264, 16, options == 0 ? kAdded : kBiased | kGated});
    Add(cases, "many_rows", {kBF16, 300, 24, 40, options});
    Add(cases, "tiny_n", {kBF16, 33, 1, 576, options});
    Add(cases, "tiny_n", {kF16, 17, 3, 2048, options});
    Add(cases, "long_k", {kBF16, 2, 16, 14336, options});
    Add(cases, "short_k", {kBF16, 1, 2048, 8, options});
    Add(cases, "odd_k", {kBF16, 7, 33, 75, options});
    Add(cases, "odd_k", {kF32, 66, 17, 37, options});
    Add(cases, "empty", {kBF16, 0, 8, 8, options});
    Add(cases, "empty", {kBF16, 3, 0, 8, options});
    Add(cases, "empty", {kBF16, 3, 8, 0, options});
  }
  for (const Shape& lead : {Shape{}, Shape{2, 3}}) {
    Case& test = Add(cases, StrCat("rank_", lead.size() + 1), {kBF16, 1, 72, 40, kAll});
    for (const int input : {kX, kResidual}) {
      Shape& shape = test.inputs[input].spec.shape;
      shape.erase(shape.begin());
      shape.insert(shape.begin(), lead.begin(), lead.end());
    }
  }
}

void AddSpecialValues(std::vector<Case>& cases) {
  constexpr int64_t kK = 128;
  for (const int64_t rows : {9, 66}) {
    const auto add = [&](const char* name, DType dtype, unsigned options, Fill x) -> Case& {
      Case& test = Add(cases, name, {dtype, rows, 40, kK, options});
      test.inputs[kX].fill = std::move(x);
      return test;
    };
    // Both x², and x times the norm's weight, pass f16's range. The normalised row does not.
    add("outliers", kF16, kNormed, Except(Random({.scale = 30}), {{5, 6e4}, {3 * kK + 99, -5e4}}))
        .inputs.back()
        .fill = Random({.offset = 20, .seed = 2});
    // x times the norm's weight lies among f16's subnormals.
    Case& faint = add("faint", kF16, kNormed, Random({.scale = 2e-4F}));
    faint.inputs.back().fill = Random({.scale = 0.003F, .offset = 0.01F, .seed = 2});
    faint.attrs["eps"] = 0.0;
    add("zeros", kBF16, kAll, Constant(0));
    for (const unsigned options : {kAdded, kNormed | kGated}) {
      add("nan_row", kBF16, options, Except(Random({}), {{2 * kK - 1, kNaN}, {4 * kK, kNaN}}));
    }
  }
}

void AddErrors(std::vector<Case>& cases) {
  const auto add = [&](const char* name, int input, const TensorSpec& spec, const char* error) {
    Case& test = Add(cases, name, {kBF16, 2, 8, 16, kAll});
    test.inputs[input].spec = spec;
    test.error = error;
  };
  add("bad_k", kWeight, {kBF16, {16, 8}}, "expected [2N,K] with K = 16");
  add("odd_gate", kWeight, {kBF16, {15, 16}}, "expected [2N,K]");
  add("bad_bias", kBias, {kBF16, {8}}, "input 'bias' is bf16[8]; expected shape [2N]");
  add("bad_norm", kNormWeight, {kF32, {16}}, "input 'norm_weight' is f32[16]; expected dtype");
  add("bad_residual", kResidual, {kBF16, {2, 16}}, "input 'residual' is bf16[2,16]");
  Add(cases, "bad", {kBF16, 2, 8, 16, kAll, {{"eps", -1.0}}}).error = "attribute 'eps' is -1";
}

// The projections of Llama-3.2-1B, Llama-3-8B and SmolLM2-135M, and shapes that tiles divide badly.
void AddModels(std::vector<Case>& cases) {
  const auto add = [&](const char* name, Linear l) {
    l.tier = Tier::kMedium;
    Add(cases, name, l).repeats = 5;
  };
  add("qkv", {kBF16, 1, 6144, 4096, kNormed});
  add("down", {kBF16, 3, 4096, 14336, kAdded});
  for (const int64_t rows : {1, 8, 33, 300}) {
    add("output", {kBF16, rows, 2048, 2048, kAdded});
    add("gate_up", {kBF16, rows, 8192, 576, kNormed | kGated});
    add("small", {kF16, rows, 1536, 576, kAll});
    add("ragged", {kF16, rows, 1001, 2056, kAll});
  }
  add("head", {kBF16, 1, 128256, 576, kNormed, {{"out_dtype", "f32"}}});
  add("head", {kBF16, 17, 50257, 192, kNormed});
  add("qkv", {kBF16, 2048, 3072, 1024, kNormed | kBiased});
  add("down", {kBF16, 2048, 512, 8192, kAdded});
  // Each multiprocessor has several tiles, with fewer k-blocks than an epilogue has steps, or more.
  for (const int64_t k : {40, 584}) {
    add("waves", {kF16, 2100, 4104, k, kBiased | kGated, {{"gate", "gelu_tanh"}}});
    add("waves", {kBF16, 2300, 4200, k, kBiased | kGated, {{"gate", "gelu"}}});
    add("waves", {kF16, 2100, 8200, k, kNormed | kAdded});
    add("waves", {kBF16, 4500, 4328, k, kBiased | kAdded});
  }
  Rng rng(18);
  for (int i = 0; i < 24; ++i) {
    const int64_t rows = rng.Between(1, i % 2 == 0 ? 64 : 1500);
    const int64_t n = 104 + rng.Size(3000);
    const int64_t k = i % 2 == 0 ? 64 * rng.Between(1, 30) : 8 * rng.Between(1, 200);
    add("random",
        {i % 3 == 0 ? kF16 : kBF16, rows, n, k, static_cast<unsigned>(rng.Between(0, kAll))});
  }
  Add(cases, "weight_past_2_31", {kBF16, 2, 132'000, 8192, kGated, {}, Tier::kLarge});
  Add(cases, "out_past_2_31", {kBF16, 66'000, 32'768, 16, kAdded, {}, Tier::kLarge});
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  AddOptions(cases);
  AddShapes(cases);
  AddSpecialValues(cases);
  AddErrors(cases);
  AddModels(cases);
  return cases;
}

// The plain computation rounds before and after the norm's weight, as Llama's definition does.
std::vector<double> NormalisedRow(const ReferenceRequest& request, int64_t row) {
  const Problem& problem = request.problem;
  const Rounding r(request);
  const int64_t k = problem.input(kX).dim(-1);
  std::vector<double> x(k);
  double squares = 0;
  for (int64_t l = 0; l < k; ++l) {
    x[l] = request.Load(kX, row * k + l);
    squares = r.F32(squares + x[l] * x[l]);
  }
  if (!problem.has_input(kNormWeight)) return x;
  const double rms = r.F32(std::sqrt(squares / static_cast<double>(k) + problem.GetFloat("eps")));
  for (int64_t l = 0; l < k; ++l) {
    x[l] = r.Stored(r.Stored(x[l] / rms) * request.Load(kNormWeight, l));
  }
  return x;
}

std::vector<double> Reference(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const std::string& gate = problem.GetString("gate");
  const DType dtype = problem.input(kX).dtype;
  const int64_t n = problem.output(0).dim(-1);
  const int64_t k = problem.input(kX).dim(-1);
  const auto stored = [&](double value) { return gemm::Stored(request, value); };
  return ComputeRows(request, n, [&](int64_t row, std::span<double> out) {
    const std::vector<double> x = NormalisedRow(request, row);
    const auto linear = [&](int64_t j) {
      const double sum = gemm::Dot(request.arithmetic, x, [&](int64_t l) {
        return LoadElement(request.inputs[kWeight], dtype, j * k + l);
      });
      return stored(sum + (problem.has_input(kBias) ? request.Load(kBias, j) : 0));
    };
    for (int64_t j = 0; j < n; ++j) {
      out[j] = linear(j);
      if (gate != "none") out[j] = stored(stored(gemm::Activated(gate, out[j])) * linear(n + j));
      if (problem.has_input(kResidual)) {
        out[j] = stored(out[j] + request.Load(kResidual, row * n + j));
      }
    }
  });
}

const bool kRegistered =
    RegisterSuite({.op = "fused_linear", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::fused_linear
