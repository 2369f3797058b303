#include <limits>
#include <numeric>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/rng.h"
#include "kernels/harness/suite.h"
#include "kernels/lib/quantized/testing/weights.h"
#include "kernels/ops/gemm/reference.h"
#include "kernels/ops/grouped_gemm/op.h"
#include "kernels/ops/grouped_gemm/reference.h"

namespace kernelserve::grouped_gemm {
namespace {

using enum DType;
using Sizes = std::vector<double>;

std::vector<double> Reference(const ReferenceRequest& request) {
  const TensorSpec& x = request.problem.input(kX);
  const int64_t k = x.dim(1);
  const int64_t n = request.problem.output(0).dim(1);
  const auto expert_of = ExpertFinder(request, kSplitSizes);
  return ComputeRows(request, n, [&](int64_t row, std::span<double> out) {
    const int64_t expert = expert_of(row);
    if (expert == request.problem.input(kSplitSizes).dim(0)) return;
    std::vector<double> left(k);
    for (int64_t l = 0; l < k; ++l) left[l] = request.Load(kX, row * k + l);
    if (request.problem.has_input(kWScale)) {
      gemm::MultiplyQuantized(request, kW, kWScale, expert, left, out);
      return;
    }
    for (int64_t j = 0; j < n; ++j) {
      const auto weight = [&](int64_t l) {
        return LoadElement(request.inputs[kW], x.dtype, (expert * n + j) * k + l);
      };
      out[j] = gemm::Stored(request, gemm::Dot(request.arithmetic, left, weight));
    }
  });
}

// Appends a case and returns it, for adjustments.
Case& Add(std::vector<Case>& cases, std::string_view name, DType dtype, const Sizes& sizes,
          int64_t n, int64_t k, Tier tier = Tier::kSmall) {
  const auto rows = static_cast<int64_t>(std::accumulate(sizes.begin(), sizes.end(), 0.0));
  const int64_t groups = std::ssize(sizes);
  Case& added = cases.emplace_back(Case{
      .name = StrCat(name, "_", dtype, "_", rows, "x", n, "x", k),
      .inputs = {{"x", {dtype, {rows, k}}},
                 {"w", {dtype, {groups, n, k}}},
                 {"split_sizes", {kI32, {groups}}, Values(sizes)}},
      .tier = tier,
  });
  if (dtype != kF32 && rows > 0 && n > 0 && k > 0 && n % 8 == 0 && k % 8 == 0) {
    added.must_run = {"grouped_gemm.sm90"};
  }
  if (dtype == kF32 && k >= 16) added.must_run = {"grouped_gemm.sm80_split"};
  return added;
}

// About a quarter of the experts are empty, and the others have up to `most` rows.
Sizes RandomSizes(int64_t groups, int64_t most) {
  const Fill draw = Integers(groups, -most / 3, most);
  Sizes sizes(groups);
  for (int64_t group = 0; group < groups; ++group) sizes[group] = std::max(draw(group), 0.0);
  return sizes;
}

void AddShapes(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    Add(cases, "ragged", dtype, {130, 1, 64, 7}, 136, 72);
    Add(cases, "odd", dtype, {33, 5, 70}, 67, 45);
  }
  Add(cases, "whole_tiles", kBF16, {128, 256}, 256, 64);
  Add(cases, "one_expert", kF16, {259}, 24, 520);
  Add(cases, "decode", kBF16, RandomSizes(32, 4), 136, 264);
  Add(cases, "flat_weights", kBF16, {9, 20, 3}, 40, 24).inputs[kW].spec.shape = {120, 24};
  Add(cases, "i64_sizes", kBF16, {9, 20, 3}, 40, 24).inputs[kSplitSizes].spec.dtype = kI64;
  for (const int64_t num_sms : {1, 3}) {
    Add(cases, StrCat("num_sms_", num_sms), kBF16, {140, 0, 131, 2}, 264, 40).attrs = {
        {"num_sms", num_sms}};
  }
  Add(cases, "many_experts", kBF16, RandomSizes(1031, 3), 8, 8);
  Add(cases, "many_experts", kF32, RandomSizes(66000, 3), 3, 2);
  Add(cases, "many_experts", kBF16, RandomSizes(66000, 3), 8, 8, Tier::kMedium);
}

void AddEmpty(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kBF16}) {
    Add(cases, "first_empty", dtype, {0, 20, 9}, 40, 24);
    Add(cases, "last_empty", dtype, {20, 9, 0}, 40, 24);
    Add(cases, "consecutive_empty", dtype, {5, 0, 0, 0, 130, 0, 0, 2}, 40, 24);
    Add(cases, "all_but_one_empty", dtype, {0, 0, 0, 17, 0}, 40, 24);
    Add(cases, "all_empty", dtype, {0, 0}, 40, 24);
    Add(cases, "no_experts", dtype, {}, 40, 24);
    Add(cases, "no_columns", dtype, {3, 4}, 0, 24);
    Add(cases, "no_depth", dtype, {3, 4}, 40, 0);
  }
}

void AddNumerics(std::vector<Case>& cases) {
  for (const DType dtype : {kF32, kBF16}) {
    // Neither a neighbouring expert's rows nor an idle expert's weights may leak.
    Case& poisoned = Add(cases, "non_finite", dtype, {5, 0, 9, 6}, 24, 40);
    poisoned.inputs[kX].fill = Except(Integers(1, -3, 3), {{5 * 40, kNaN}, {14 * 40, kInf}});
    poisoned.inputs[kW].fill = [normal = Integers(2, -3, 3)](int64_t index) {
      return index / (int64_t{24} * 40) == 1 ? kNaN : normal(index);
    };
  }
  Case& wide = Add(cases, "to_f32", kBF16, {20, 0, 31}, 40, 264);
  wide.inputs[kX].fill = Integers(1, -15, 15);
  wide.inputs[kW].fill = Integers(2, -15, 15);
  wide.attrs = {{"out_dtype", "f32"}};
  wide.must_run.clear();
}

// What f32 must keep when it is split into bf16 terms.
void AddSplit(std::vector<Case>& cases) {
  constexpr int64_t kK = 36;
  constexpr double kLargest = std::numeric_limits<float>::max();
  const auto add = [&](const char* name, const Fill& x, const Fill& w) {
    Case& test = Add(cases, StrCat("bf16_terms_", name), kF32, {9, 4}, 12, kK);
    test.inputs[kX].fill = x;
    test.inputs[kW].fill = w;
  };
  const auto normal = [](double scale, uint64_t seed) -> Fill {
    return [=](int64_t index) { return scale * RandomValue({.seed = seed}, index); };
  };
  const Fill diagonal = [](int64_t index) { return index / kK == index % kK ? 1 : 0; };
  add("all_bits", normal(1, 1), diagonal);
  add("subnormal_x", normal(0x1p-135, 1), normal(0x1p100, 2));
  add("subnormal_out", normal(0x1p-70, 1), normal(0x1p-70, 2));
  add("large_out", normal(0x1p39, 1), normal(0x1p37, 2));  // Only some sums are redone.
  add("largest", Except(normal(0x1p120, 1), {{3, kLargest}, {kK, -kLargest}}), normal(0x1p-9, 2));
  // The sums of the first 16 products and of the next overflow in opposite directions.
  add("opposite_overflows", Constant(0x1p45),
      [](int64_t index) { return index % kK < 16 ? 0x1p45 : (index % kK < 32 ? -0x1p44 : 0); });
  add("infinite", Except(normal(1, 1), {{1, kInf}, {kK, -kInf}}), Integers(2, -1, 1));
  Add(cases, "bf16_terms_tiles", kF32, {131, 3}, 133, 18);
  // Sums of one sign show a tensor core's truncation, which the emulator does not have.
  for (const int64_t k : {2048, 65536}) {
    Case& deep = Add(cases, "bf16_terms_one_sign", kF32, {40}, 40, k, Tier::kMedium);
    deep.inputs[kX].fill = Random({.distribution = Distribution::kUniform, .seed = 1});
    deep.inputs[kW].fill = Random({.distribution = Distribution::kUniform, .seed = 2});
  }
}

// x has more rows than the experts take, and those hold NaN.
void AddPadding(std::vector<Case>& cases) {
  const auto add = [&](const char* name, DType dtype, const Sizes& sizes, int64_t padding,
                       int64_t n, int64_t k, Tier tier = Tier::kSmall) -> Case& {
    Case& test = Add(cases, StrCat("padding_", name), dtype, sizes, n, k, tier);
    CaseInput& x = test.inputs[kX];
    x.fill = NaNFrom(x.spec.elements(), Random({}));
    x.spec.shape[0] += padding;
    return test;
  };
  for (const DType dtype : {kF32, kF16, kBF16}) {
    add("ragged", dtype, {33, 0, 70, 0}, 150, 136, 72);
    add("odd", dtype, {20, 5}, 2, 67, 40);
  }
  add("within_a_chunk", kBF16, {2, 1}, 3, 1, 8);
  add("to_f32", kBF16, {20, 5}, 9, 41, 24).attrs = {{"out_dtype", "f32"}};
  add("on_one_sm", kBF16, {20, 5}, 300, 264, 24).attrs = {{"num_sms", int64_t{1}}};
  add("only", kBF16, {0, 0}, 37, 40, 24).must_run = {"grouped_gemm.sm90"};
  add("without_experts", kBF16, {}, 37, 40, 24);
  add("without_depth", kBF16, {3, 4}, 5, 40, 0);
  add("waves", kBF16, {1500, 0, 129, 700}, 3000, 1544, 136, Tier::kMedium).repeats = 20;
  add("vast", kBF16, {1000, 200}, 261000, 8200, 16, Tier::kLarge);
}

void AddBadSizes(std::vector<Case>& cases) {
  const auto add = [&](std::string_view name, const Sizes& sizes, int64_t rows, const char* error,
                       DType index_dtype = kI32, int64_t n = 40) {
    Case& bad = Add(cases, name, kBF16, Sizes(sizes.size(), 0), n, 24);
    bad.inputs[kX].spec.shape[0] = rows;
    bad.inputs[kSplitSizes] = {"split_sizes", {index_dtype, {std::ssize(sizes)}}, Values(sizes)};
    bad.error = error;
  };
  add("negative_size", {20, -4, 16}, 32, "'split_sizes' holds -4 at position 1");
  add("one_row_too_many", {10, 10, 13}, 32, "'split_sizes' sums to 33; expected at most 32");
  add("sum_too_large", {32, 32, 32}, 32, "'split_sizes' sums to 96; expected at most 32");
  add("sum_wraps_i32", {0x1p31 - 1, 0x1p31 - 1, 34}, 32, "holds 2147483647 at position 0");
  add("size_wraps_i32", {16, 0x1p32 + 16}, 32, "holds 4294967312 at position 1", kI64);
  add("sum_wraps_i64", {32, 0x1p62, 0x1p62, 0x1p62, 0x1p62}, 32, "at position 1", kI64);
  add("sizes_without_rows", {0, 1}, 0, "holds 1 at position 1");
  add("bad_sum_without_columns", {31, 2}, 32, "sums to 33", kI32, 0);
  Sizes late(700, 0);
  late[0] = 32;
  late[333] = -1;
  late[690] = -2;
  add("first_of_two_bad_sizes", late, 32, "holds -1 at position 333");
}

void AddRandom(std::vector<Case>& cases) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    Rng rng(seed);
    Sizes sizes(rng.Between(1, 7));
    for (double& size : sizes) size = rng.OneIn(4) ? 0 : static_cast<double>(rng.Size(140));
    const int64_t n = rng.Size(140);
    const int64_t k = rng.Size(80);
    Case& added = Add(cases, StrCat("random_", seed), rng.FloatDType(), sizes, n, k);
    added.inputs[kX].fill = Integers(1, -3, 3);
    added.inputs[kW].fill = Integers(2, -3, 3);
  }
}

void AddBig(std::vector<Case>& cases) {
  Add(cases, "waves", kBF16, RandomSizes(24, 900), 1544, 328, Tier::kMedium);
  Add(cases, "waves", kF16, {3001, 0, 1, 127, 129, 2048}, 2056, 200, Tier::kMedium);
  Add(cases, "waves", kF32, RandomSizes(12, 700), 1028, 132, Tier::kMedium);
  Add(cases, "waves_odd", kBF16, RandomSizes(12, 700), 1001, 333, Tier::kMedium);
  Add(cases, "waves_on_5_sms", kBF16, RandomSizes(9, 400), 776, 136, Tier::kMedium).attrs = {
      {"num_sms", int64_t{5}}};
  Add(cases, "decode", kBF16, RandomSizes(128, 9), 520, 1032, Tier::kMedium).repeats = 20;
  Add(cases, "repeated", kBF16, RandomSizes(40, 500), 1032, 64, Tier::kMedium).repeats = 500;
  Add(cases, "vast_out", kBF16, {100000, 0, 162000, 200}, 8200, 16, Tier::kLarge);
  Add(cases, "vast_x", kF16, {1000000, 48000, 700}, 16, 2056, Tier::kLarge);
  Add(cases, "vast_w", kBF16, Sizes(520, 2), 2048, 2048, Tier::kLarge);
}

void AddQuantized(std::vector<Case>& cases) {
  for (const char* format : {"fp8", "mxfp4"}) {
    const auto add = [&](const char* name, DType dtype, const Sizes& sizes, int64_t n, int64_t k,
                         Tier tier = Tier::kSmall) -> Case& {
      Case& test = Add(cases, StrCat(format, "_", name), dtype, sizes, n, k, tier);
      test.must_run.clear();
      quantized::QuantizeInput(test, "w", format);
      return test;
    };
    add("few", kBF16, {1, 0, 2, 5}, 131, 128);
    add("on_1_sm", kBF16, {3, 1}, 24, 640).attrs["num_sms"] = int64_t{1};
    Case& padded = add("padded", kBF16, {0, 6, 1}, 24, 256);
    padded.inputs[kX] = {"x", {kBF16, {11, 256}}, NaNFrom(int64_t{7} * 256, Random({}))};
    if (std::string_view(format) == "fp8") padded.attrs["precision"] = "fp8";
    Case& bad = add("bad_sum", kBF16, {2, 2}, 8, 128);
    bad.inputs[kSplitSizes].fill = Constant(3);
    bad.error = "sums to 6";
    for (const DType dtype : {kF16, kF32}) add("few", dtype, {4, 0, 3}, 19, 256);
    add("decode", kBF16, RandomSizes(32, 6), 1000, 2944, Tier::kMedium);
    add("prefill", kBF16, RandomSizes(9, 400), 776, 512, Tier::kMedium).must_run = {
        "grouped_gemm.sm90_dequantize"};
  }
}

void AddFp8Activations(std::vector<Case>& cases) {
  const auto add = [&](const char* name, DType dtype, const Sizes& sizes, int64_t n,
                       int64_t k) -> Case& {
    Case& test = Add(cases, StrCat("fp8_activations_", name), dtype, sizes, n, k, Tier::kMedium);
    quantized::QuantizeInput(test, "w", "fp8");
    test.attrs["precision"] = "fp8";
    test.must_run = {"grouped_gemm.sm90_fp8"};
    return test;
  };
  add("waves", kBF16, RandomSizes(36, 1500), 648, 640).repeats = 20;
  add("shallow", kF16, RandomSizes(40, 700), 1032, 128).repeats = 100;
  add("decode", kBF16, RandomSizes(64, 9), 264, 1152);
  add("on_3_sms", kBF16, {1900, 0, 131, 2, 4000}, 392, 384).attrs["num_sms"] = int64_t{3};
  CaseInput& x = add("padding", kBF16, {9000, 0, 129, 700}, 1032, 256).inputs[kX];
  x.fill = NaNFrom(x.spec.elements(), Random({}));
  x.spec.shape[0] += 9000;
  Case& bad = add("bad_sum", kBF16, {4000, 4000}, 2056, 256);
  bad.inputs[kSplitSizes].fill = Constant(4001);
  bad.error = "sums to 8002";
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  for (const auto add : {AddShapes, AddEmpty, AddNumerics, AddSplit, AddPadding, AddBadSizes,
                         AddRandom, AddBig, AddQuantized, AddFp8Activations})
    add(cases);
  return cases;
}

const bool kRegistered =
    RegisterSuite({.op = "grouped_gemm", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::grouped_gemm
