#include <cmath>
#include <vector>

#include "kernels/lib/mxfp8/testing/inputs.h"
#include "kernels/ops/mxfp8/reference.h"

namespace kernelserve::mxfp8 {
namespace {

using enum DType;

struct NamedShape {
  const char* name;
  Shape shape;
  Tier tier = Tier::kSmall;
};

std::vector<NamedShape> Shapes() {
  return {{"one_block", {32}},
          {"whole_tiles", {256, 256}},
          {"ragged", {131, 160}},
          {"experts", {3, 37, 96}},
          {"rank_4", {2, 2, 130, 32}},
          {"no_rows", {0, 64}},
          {"no_columns", {5, 0}},
          {"waves", {3, 2051, 2080}, Tier::kMedium},
          {"vast", {(int64_t{1} << 20) + 3, 2080}, Tier::kLarge}};
}

// Normal values, times a power of two that changes from block to block.
Fill Varied(int least_exponent, int most_exponent) {
  return [exponent = Integers(1, least_exponent, most_exponent)](int64_t index) {
    return std::ldexp(RandomValue({}, index), static_cast<int>(exponent(index / 32)));
  };
}

void AddQuantizeValues(std::vector<Case>& cases, const char* rounding) {
  const auto add = [&](const char* name, DType dtype, int64_t blocks, const Fill& fill) {
    cases.push_back({StrCat(name, "_", dtype, "_", rounding),
                     {{"x", {dtype, {blocks, 32}}, fill}},
                     {{"rounding", rounding}}});
  };
  add("zeros", kF32, 2, Constant(0));
  add("subnormal", kF32, 64, Varied(-149, -115));
  add("subnormal", kF16, 64, Varied(-24, -10));
  add("whole_range", kF32, 512, Varied(-127, 125));
  add("non_finite", kF32, 5,
      Except(Varied(0, 0), {{0, kNaN}, {63, kInf}, {105, -kInf}, {130, 0x1.fffffep127}}));
  // 448 fits its scale exactly, and the next f32 does not.
  add("edge_of_a_scale", kF32, 4,
      Except(Varied(0, 0), {{0, 448}, {32, 0x1.c00002p8}, {64, -512}, {96, 0x1.fffffep8}}));
  // Every pattern among its neighbours, and as a small value under a scale of 1, ties included.
  add("all_patterns", kBF16, 2048,
      [](int64_t index) { return BF16ToFloat(static_cast<uint16_t>(index)); });
  add("all_ties", kBF16, 90, [](int64_t index) {
    return index % 32 == 0 ? 256 : BF16ToFloat(static_cast<uint16_t>(0x3900 + index - index / 32));
  });
}

std::vector<Case> QuantizeCases() {
  std::vector<Case> cases;
  for (const bool blocked : {false, true}) {
    for (const NamedShape& each : Shapes()) {
      for (const DType dtype : {kBF16, kF16, kF32}) {
        if (each.tier != Tier::kSmall && dtype != kBF16) continue;
        cases.push_back({.name = StrCat(each.name, "_", dtype, "_", LayoutName(blocked)),
                         .inputs = {{"x", {dtype, each.shape}, Varied(-6, 6)}},
                         .attrs = {{"sf_layout", LayoutName(blocked)}},
                         .tier = each.tier});
      }
    }
  }
  for (const char* rounding : {"floor", "ceil"}) AddQuantizeValues(cases, rounding);
  return cases;
}

std::vector<Case> DequantizeCases() {
  std::vector<Case> cases;
  for (const bool blocked : {false, true}) {
    const char* layout = LayoutName(blocked);
    for (const NamedShape& each : Shapes()) {
      cases.push_back({.name = StrCat(each.name, "_", layout),
                       .inputs = {RandomElements("x", each.shape, 1),
                                  Scales("scale", each.shape, blocked, Integers(2, 90, 160))},
                       .attrs = {{"sf_layout", layout}},
                       .tier = each.tier});
    }
    for (const char* out : {"f32", "f16", "bf16"}) {
      cases.push_back(
          {.name = StrCat("all_codes_to_", out, "_", layout),
           .inputs = {{"x", {kU8, {256, 256}}, [](int64_t index) { return index % 256; }},
                      Scales("scale", {256, 256}, blocked,
                             [](int64_t block) { return block / 8; })},
           .attrs = {{"sf_layout", layout}, {"out_dtype", out}}});
    }
  }
  return cases;
}

const bool kRegistered = RegisterSuite({"quantize_mxfp8", QuantizeCases, QuantizeReference}) &&
                         // The result is the exact value rounded once, so nothing is allowed.
                         RegisterSuite({"dequantize_mxfp8", DequantizeCases, DequantizeReference,
                                        [](const Problem& /*problem*/) { return Tolerance{}; }});

}  // namespace
}  // namespace kernelserve::mxfp8
