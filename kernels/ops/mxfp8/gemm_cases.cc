#include <numeric>
#include <string>
#include <vector>

#include "kernels/harness/rng.h"
#include "kernels/lib/mxfp8/testing/inputs.h"
#include "kernels/ops/mxfp8/reference.h"

namespace kernelserve::mxfp8 {
namespace {

using enum DType;
using Sizes = std::vector<double>;

struct GemmCase {
  std::string name;
  Sizes sizes;  // mm_mxfp8 takes their sum as M.
  int64_t n;
  int64_t k;
  Tier tier = Tier::kSmall;
  DType x_dtype = kE4M3;
  // Bytes, by the index within one matrix. By default, random values of about 1.
  Fill x_codes = nullptr;
  Fill w_codes = nullptr;
  Fill x_scales = UsualScales(3);
  Fill w_scales = nullptr;
  int repeats = 2;
};

Case Build(const GemmCase& spec, bool grouped, bool blocked) {
  const int64_t groups = std::ssize(spec.sizes);
  const Shape x = {static_cast<int64_t>(std::reduce(spec.sizes.begin(), spec.sizes.end())), spec.k};
  const Shape w = grouped ? Shape{groups, spec.n, spec.k} : Shape{spec.n, spec.k};
  const auto each_expert = [](const Fill& fill, int64_t size) -> Fill {
    return [=](int64_t index) { return fill(index % size); };
  };
  Case test = {
      .name = StrCat(spec.name, "_", x[0], "x", spec.n, "x", spec.k, "_", LayoutName(blocked)),
      .attrs = {{"sf_layout", LayoutName(blocked)}},
      .tier = spec.tier,
      .repeats = spec.repeats};
  const std::string x_name = grouped ? "x" : "a";
  const std::string w_name = grouped ? "w" : "b";
  const int64_t w_size = spec.n * spec.k;
  test.inputs = {
      spec.x_codes ? CaseInput{x_name, {kU8, x}, spec.x_codes} : RandomElements(x_name, x, 1),
      spec.w_codes ? CaseInput{w_name, {kU8, w}, each_expert(spec.w_codes, w_size)}
                   : RandomElements(w_name, w, 2),
      Scales(w_name + "_scale", w, blocked,
             spec.w_scales ? each_expert(spec.w_scales, w_size / 32) : UsualScales(4))};
  if (IsFloat(spec.x_dtype)) {
    test.inputs[0] = {x_name, {spec.x_dtype, x}};
  } else {
    test.inputs.push_back(Scales(x_name + "_scale", x, blocked, spec.x_scales));
  }
  if (grouped) test.inputs.push_back({"split_sizes", {kI32, {groups}}, Values(spec.sizes)});
  if ((spec.x_dtype == kE4M3 || spec.x_dtype == kBF16) && x[0] * spec.n * spec.k > 0) {
    test.must_run = {grouped ? "grouped_gemm_mxfp8.sm90" : "mm_mxfp8.sm90"};
  }
  return test;
}

// Row i of x holds values in block i only, with scale byte i; w has byte 254 - i there. Every
// pair of opposite scales then gives an output of the same size, and none hides behind another.
GemmCase OppositeScales(const char* name, const Sizes& sizes, int64_t first) {
  constexpr int64_t kBlocks = 255;
  return {.name = name,
          .sizes = sizes,
          .n = 8,
          .k = kBlocks * 32,
          .x_codes =
              [=](int64_t index) {
                const bool used = index / 32 % kBlocks == first + index / 32 / kBlocks;
                return used ? 0x60 + index % 31 : 0;
              },
          .w_codes = Integers(5, 0, 0x7e),
          .x_scales = [](int64_t block) { return block % kBlocks; },
          .w_scales = [](int64_t block) { return 254 - block % kBlocks; }};
}

// Row i of x holds code i alone, under a scale that brings every row to the same size.
GemmCase AllCodes() {
  return {.name = "all_codes",
          .sizes = {200, 56},
          .n = 8,
          .k = 32,
          .x_codes = [](int64_t index) { return index % 32 == index / 32 % 32 ? index / 32 : 0; },
          .x_scales = [](int64_t block) { return 134 - block % 128 / 8; }};
}

// Row i of w holds code i alone, in each block of a k-block in turn, and all rows have one size.
GemmCase AllWeightCodes() {
  return {
      .name = "all_weight_codes",
      .sizes = {3, 2},
      .n = 256,
      .k = 128,
      .w_codes = [](int64_t index) { return index % 128 == index / 128 % 128 ? index / 128 : 0; },
      .w_scales = [](int64_t block) { return 134 - block / 4 % 128 / 8; }};
}

// out[i,j] is code i under scale j, times 1 under the opposite scale.
GemmCase EveryCodeAndScale() {
  constexpr int64_t kBlocks = 255;
  constexpr int64_t kDepth = kBlocks * 32;
  constexpr int64_t kOne = 0x38;
  return {.name = "every_code_and_scale",
          .sizes = {200, 56},
          .n = kBlocks,
          .k = kDepth,
          .tier = Tier::kMedium,
          .x_codes = [](int64_t index) { return index % 32 == 0 ? index / kDepth : 0; },
          .w_codes = [](int64_t index) { return index % kDepth == index / kDepth * 32 ? kOne : 0; },
          .x_scales = [](int64_t block) { return block % kBlocks; },
          .w_scales = [](int64_t block) { return 254 - block % kBlocks; }};
}

// Opposite scales again, but only those at which every value of both operands fits in bf16. No sum
// is then left to a kernel's slower path for the extremes.
GemmCase FittingScales() {
  constexpr int64_t kBlocks = 239;
  return {.name = "fitting_scales",
          .sizes = {2, 1},
          .n = 8,
          .k = kBlocks * 32,
          .x_scales = [](int64_t block) { return 246 - block % kBlocks; },
          .w_scales = [](int64_t block) { return 8 + block % kBlocks; }};
}

// An expert for each of the Hopper kernels' loops, and some just past a tile's edge.
Sizes EveryWidth() {
  Sizes sizes = {17, 65, 257};
  for (int width = 16; width <= 256; width += 16) sizes.push_back(width);
  return sizes;
}

void AddNumerics(std::vector<GemmCase>& specs) {
  specs.push_back(OppositeScales("opposite_scales", {100, 0, 155}, 0));
  specs.push_back(OppositeScales("least_scales", {2, 2}, 0));
  specs.push_back(OppositeScales("greatest_scales", {3, 6}, 246));
  specs.push_back(AllCodes());
  specs.push_back(AllWeightCodes());
  specs.push_back(EveryCodeAndScale());
  specs.push_back(FittingScales());
  specs.push_back(
      {.name = "extremes_among_waves",
       .sizes = {1500, 0, 1, 1700},
       .n = 1544,
       .k = 352,
       .tier = Tier::kMedium,
       .x_scales = [](int64_t block) { return block % 11 == 7 ? 240 : 120; },
       .w_scales = [](int64_t block) { return block % 11 == 7 ? 1 + block / 11 % 5 : 120; }});
  // The second has the scales 0 and 0xFF of the quantiser's all-zero and non-finite blocks.
  const Fill codes = Integers(6, 0, 0x7e);
  specs.push_back({.name = "nan_elements",
                   .sizes = {5, 9},
                   .n = 24,
                   .k = 64,
                   .x_codes = Except(codes, {{5 * 64, 0x7f}}),
                   .w_codes = Except(codes, {{3 * 64 + 63, 0xff}})});
  specs.push_back({.name = "nan_and_zero_blocks",
                   .sizes = {5, 9},
                   .n = 24,
                   .k = 64,
                   .x_codes = [=](int64_t index) { return index < 32 ? 0 : codes(index); },
                   .x_scales = Except(UsualScales(3), {{0, 0}, {10, 0xff}}),
                   .w_scales = Except(UsualScales(4), {{7, 0xff}})});
  // One block that bf16 cannot hold in each operand, far from a thread's first accumulators.
  specs.push_back({.name = "lone_misfits",
                   .sizes = {250},
                   .n = 128,
                   .k = 64,
                   .x_scales = Except(Integers(3, 126, 128), {{2 * 243, 1}}),
                   .w_scales = Except(Integers(4, 126, 128), {{2 * 77 + 1, 2}})});
  // On both sides of the greatest scale that the Hopper kernels take in one multiplication.
  for (const int greatest : {134, 135}) {
    specs.push_back({.name = StrCat("scales_to_", greatest),
                     .sizes = {3, 70, 130, 250},
                     .n = 24,
                     .k = 96,
                     .w_scales = Integers(4, greatest - 2, greatest)});
  }
  specs.push_back({.name = "tiny_weights",
                   .sizes = {5, 9},
                   .n = 24,
                   .k = 64,
                   .x_scales = Integers(3, 230, 240),
                   .w_scales = Integers(4, 0, 2)});
  // Results among the least values of their dtype, from scales that fit in bf16 and that do not.
  for (const int scale : {1, 54}) {
    specs.push_back({.name = StrCat("tiny_results_", scale),
                     .sizes = {5, 9},
                     .n = 24,
                     .k = 512,
                     .x_scales = Constant(108 - scale),
                     .w_scales = Constant(scale)});
  }
  specs.push_back({.name = "tiny_results_f32",
                   .sizes = {5, 9},
                   .n = 24,
                   .k = 512,
                   .x_dtype = kF32,
                   .w_codes = Integers(5, 1, 15),
                   .w_scales = Constant(0)});
  // The first block has weights past f32's range, which only zeros meet.
  specs.push_back({.name = "tiny_results_beside_huge_weights",
                   .sizes = {5, 9},
                   .n = 24,
                   .k = 512,
                   .x_codes = [=](int64_t index) { return index % 512 < 32 ? 0 : codes(index); },
                   .x_scales = Constant(54),
                   .w_scales = [](int64_t block) { return block % 16 == 0 ? 254 : 54; }});
}

std::vector<GemmCase> Specs() {
  std::vector<GemmCase> specs = {
      {"whole_tiles", {128, 128}, 128, 128},
      {"ragged", {0, 130, 1, 0, 0, 33, 0}, 67, 96},
      {"few_rows", {3, 0, 9, 1}, 136, 544},
      {"all_but_one_empty", {0, 0, 0, 17, 0}, 40, 64},
      {"one_row", {1}, 1, 32},
      {"no_rows", {0, 0}, 8, 32},
      {"no_columns", {2, 3}, 0, 32},
      {"no_depth", {2, 3}, 8, 0},
      {"waves", {1500, 0, 1, 2100, 375}, 1544, 352, Tier::kMedium},
      {"waves_odd", {700, 1301}, 1001, 160, Tier::kMedium},
      {.name = "decode",
       .sizes = {4, 0, 9, 1, 2},
       .n = 2056,
       .k = 2080,
       .tier = Tier::kMedium,
       .repeats = 20},
      {"every_width", EveryWidth(), 264, 416, Tier::kMedium},
      {"long_k", {9, 7}, 520, 14368, Tier::kMedium},
      {"floating_waves", {700, 0, 1301}, 1544, 288, Tier::kMedium, kBF16},
      {.name = "repeated",
       .sizes = {900, 1100},
       .n = 3080,
       .k = 32,
       .tier = Tier::kMedium,
       .repeats = 500},
      {"vast_out", {100000, 162200}, 8200, 32, Tier::kLarge},
      {"vast_x", {1000000, 48700}, 16, 2080, Tier::kLarge},
      {"vast_w", {3, 2}, 524300, 4128, Tier::kLarge},
  };
  for (const DType dtype : {kF32, kF16, kBF16}) {
    specs.push_back({StrCat("floating_", dtype), {130, 0, 7}, 72, 96, Tier::kSmall, dtype});
    specs.push_back({StrCat("floating_", dtype), {3, 0, 7}, 67, 288, Tier::kSmall, dtype});
  }
  AddNumerics(specs);
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Rng rng(seed);
    Sizes sizes(rng.Between(1, 5));
    for (double& size : sizes) size = static_cast<double>(rng.Size(70));
    specs.push_back({StrCat("random_", seed), sizes, rng.Size(140), 32 * rng.Between(1, 6)});
  }
  return specs;
}

std::vector<Case> CommonCases(bool grouped) {
  std::vector<Case> cases;
  for (const GemmCase& spec : Specs()) {
    for (const bool blocked : {false, true}) cases.push_back(Build(spec, grouped, blocked));
  }
  return cases;
}

std::vector<Case> GroupedCases() {
  std::vector<Case> cases = CommonCases(true);
  const auto add = [&](const char* name) -> Case& {
    return cases.emplace_back(Build({name, {140, 0, 20}, 136, 64}, true, true));
  };
  add("flat_weights").inputs[1].spec.shape = {int64_t{3} * 136, 64};
  Sizes many(66'000);
  for (size_t group = 0; group < many.size(); ++group) many[group] = static_cast<double>(group % 3);
  cases.push_back(Build({"many_experts", many, 8, 32, Tier::kMedium}, true, false));
  add("num_sms").attrs["num_sms"] = int64_t{3};
  // The last of `sizes` is padding: rows of x that hold NaN, and that no expert takes.
  const auto add_padded = [&](GemmCase spec) {
    const auto used = static_cast<int64_t>(std::reduce(spec.sizes.begin(), spec.sizes.end() - 1));
    spec.x_scales = [=, usual = spec.x_scales](int64_t block) {
      return block >= used * spec.k / 32 ? 0xff : usual(block);
    };
    Case& test = cases.emplace_back(Build(spec, true, false));
    if (IsFloat(spec.x_dtype)) test.inputs[0].fill = NaNFrom(used * spec.k, Random({}));
    spec.sizes.back() = 0;
    test.inputs.back().fill = Values(spec.sizes);
  };
  for (const DType dtype : {kE4M3, kF32, kF16, kBF16}) {
    add_padded({StrCat("padding_", dtype), {20, 0, 5, 38}, 67, 64, Tier::kSmall, dtype});
  }
  add_padded({"padding_only", {0, 37}, 40, 32});
  add_padded({.name = "padding_after_misfits",
              .sizes = {5, 9, 20},
              .n = 24,
              .k = 64,
              .x_scales = Integers(3, 230, 240),
              .w_scales = Integers(4, 0, 2)});
  add_padded({"padding_waves", {1500, 0, 129, 3000}, 1544, 160, Tier::kMedium});
  const auto add_bad = [&](const char* name, const Sizes& sizes, const char* error) {
    Case& bad = add(name);
    bad.inputs.back() = {"split_sizes", {kI64, {3}}, Values(sizes)};
    bad.error = error;
  };
  add_bad("negative_size", {160, -1, 1}, "'split_sizes' holds -1 at position 1");
  add_bad("wrong_sum", {160, 160, 160}, "'split_sizes' sums to 480; expected at most 160");
  return cases;
}

const bool kRegistered =
    RegisterSuite({"mm_mxfp8", [] { return CommonCases(false); }, GemmReference}) &&
    RegisterSuite({"grouped_gemm_mxfp8", GroupedCases, GemmReference});

}  // namespace
}  // namespace kernelserve::mxfp8
