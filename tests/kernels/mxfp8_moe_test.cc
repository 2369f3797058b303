// What the selftest's cases leave open about the MXFP8 operators, topk_softmax and moe: values
// worked out on paper, and the messages for bad calls.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/lib/mxfp8/format.h"
#include "tests/kernels/small_calls.h"

namespace kernelserve {
namespace {

using enum DType;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;

TEST(Mxfp8Test, FloorSaturatesWhereCeilTakesTheNextScale) {
  Case test = {.inputs = {{"x", {kF32, {32}}, Except(Constant(17), {{0, -500}})}}};
  EXPECT_THAT(OnCpu("quantize_mxfp8", test, "scale"), ElementsAre(1));
  EXPECT_EQ(OnCpu("quantize_mxfp8", test)[0], -448);
  EXPECT_EQ(OnCpu("quantize_mxfp8", test)[1], 16);  // A tie, between 16 and 18.
  test.attrs["rounding"] = "ceil";
  EXPECT_THAT(OnCpu("quantize_mxfp8", test, "scale"), ElementsAre(2));
  EXPECT_EQ(OnCpu("quantize_mxfp8", test)[0], -256);
}

TEST(Mxfp8Test, BlockedScalesLieInTilesPaddedForEachMatrix) {
  const mxfp8::Layout layout = {.matrices = 2, .rows = 130, .k = 160, .blocked = true};
  const auto byte = [&](int64_t matrix, int64_t row, int64_t column) {
    return layout.ScaleOfBlock((matrix * 130 + row) * 5 + column);
  };
  EXPECT_EQ(layout.scale_bytes(), 2 * 4 * 512);
  EXPECT_EQ(byte(0, 1, 3), 19);
  EXPECT_EQ(byte(0, 32, 0), 4);
  EXPECT_EQ(byte(0, 127, 3), 511);
  EXPECT_EQ(byte(0, 0, 4), 512);
  EXPECT_EQ(byte(0, 129, 0), 1024 + 16);
  EXPECT_EQ(byte(1, 0, 0), 2048);
}

TEST(Mxfp8Test, EveryCodeUnderEveryScaleTimesItsOppositeIsExact) {
  // Expert s has the rows of scale s, and the weight 2^(127-s).
  const auto first_of_row = [](const Fill& code) -> Fill {
    return [=](int64_t index) { return index % 32 == 0 ? code(index / 32) : 0; };
  };
  const Case test = {
      .inputs = {{"x", {kU8, {65536, 32}}, first_of_row([](int64_t row) { return row % 256; })},
                 {"x_scale", {kU8, {65536, 1}}, [](int64_t row) { return row / 256; }},
                 {"w", {kE4M3, {256, 1, 32}}, first_of_row(Constant(1))},
                 {"w_scale", {kU8, {256, 1, 1}}, [](int64_t scale) { return 254 - scale % 255; }},
                 {"split_sizes", {kI32, {256}}, Constant(256)}}};
  const std::vector<float> out = OnCpu("grouped_gemm_mxfp8", test);
  for (int row = 0; row < 65536; ++row) {
    const float want = row / 256 == 255 ? NAN : E4M3ToFloat(static_cast<uint8_t>(row));
    ASSERT_TRUE(out[row] == want || (std::isnan(out[row]) && std::isnan(want))) << "row " << row;
  }
}

TEST(Mxfp8Test, NamesWhatIsWrongWithACall) {
  const auto refusal = [](NamedSpecs changed, const Attrs& attrs = {}) {
    changed.insert({{"a", {kE4M3, {3, 64}}},
                    {"a_scale", {kE8M0, {3, 2}}},
                    {"b", {kU8, {5, 64}}},
                    {"b_scale", {kU8, {5, 2}}}});
    return Refusal("mm_mxfp8", changed, attrs);
  };
  EXPECT_THAT(refusal({{"b", {kU8, {64, 5}}}}), HasSubstr("'b' is u8[64,5]; expected shape [N,K]"));
  EXPECT_THAT(refusal({{"b_scale", {kU8, {2, 5}}}}), HasSubstr("[...,K/32] = [5,2]"));
  EXPECT_THAT(refusal({{"a", {kBF16, {3, 64}}}}), HasSubstr("as 'a_scale' is given"));
  EXPECT_THAT(refusal({}, {{"sf_layout", "cublas_blocked"}}), HasSubstr("expected 512 bytes"));
  EXPECT_THAT(Refusal("mm_mxfp8",
                      {{"a", {kU8, {3, 32}}}, {"b", {kU8, {5, 32}}}, {"b_scale", {kU8, {5, 1}}}}),
              HasSubstr("'a_scale' is missing"));
  EXPECT_THAT(Refusal("quantize_mxfp8", {{"x", {kF32, {4, 48}}}}), HasSubstr("multiple of 32"));
  EXPECT_THAT(Refusal("quantize_mxfp8", {{"x", {kF32, {}}}}), HasSubstr("multiple of 32"));
}

TEST(TopkSoftmaxTest, WeighsTheChosenAndBreaksTiesByIndex) {
  Case test = {.inputs = {Given("logits", {4}, {0, std::log(2), std::log(3), std::log(2)})},
               .attrs = {{"k", int64_t{2}}}};
  EXPECT_THAT(OnCpu("topk_softmax", test, "ids"), ElementsAre(2, 1));
  EXPECT_THAT(OnCpu("topk_softmax", test, "weights"),
              ElementsAre(FloatNear(0.6F, 1e-6F), FloatNear(0.4F, 1e-6F)));
  test.attrs["renormalize"] = false;
  EXPECT_THAT(OnCpu("topk_softmax", test, "weights"),
              ElementsAre(FloatNear(0.375F, 1e-6F), FloatNear(0.25F, 1e-6F)));
}

TEST(TopkSoftmaxTest, NeedsAFittingK) {
  const NamedSpecs inputs = {{"logits", {kF32, {3, 8}}}};
  EXPECT_THAT(Refusal("topk_softmax", inputs), HasSubstr("'k' is missing"));
  EXPECT_THAT(Refusal("topk_softmax", inputs, {{"k", int64_t{9}}}), HasSubstr("expected 1 to 8"));
}

TEST(MoeTest, GatesWithTheFirstRows) {
  // Expert 0 gives 3·silu(1)·2 and expert 1 gives 5·silu(0)·4.
  const Case test = {
      .inputs = {Given("x", {1, 1}, {2}), Given("w_gate_up", {2, 2, 1}, {0.5, 1, 0, 2}),
                 Given("w_down", {2, 1, 1}, {3, 5}), Given("ids", {1, 2}, {1, 0}, kI32),
                 Given("weights", {1, 2}, {0.75, 0.25})}};
  EXPECT_THAT(OnCpu("moe", test), ElementsAre(FloatNear(1.5F * 0.7310586F, 1e-6F)));
}

TEST(MoeTest, ExpertMinusOneAddsNothing) {
  const Case test = {
      .inputs = {Given("x", {2, 1}, {2, NAN}), Given("w_gate_up", {1, 2, 1}, {0.5, 1}),
                 Given("w_down", {1, 1, 1}, {3}), Given("ids", {2, 2}, {-1, 0, -1, -1}, kI32),
                 Given("weights", {2, 2}, {NAN, 0.25, NAN, 1})}};
  EXPECT_THAT(OnCpu("moe", test), ElementsAre(FloatNear(1.5F * 0.7310586F, 1e-6F), 0));
}

TEST(MoeTest, NamesWhatIsWrongWithACall) {
  const auto refusal = [](NamedSpecs changed) {
    changed.insert({{"x", {kF16, {9, 64}}},
                    {"w_gate_up", {kF16, {4, 16, 64}}},
                    {"w_down", {kF16, {4, 64, 8}}},
                    {"ids", {kI32, {9, 2}}},
                    {"weights", {kF32, {9, 2}}}});
    return Refusal("moe", changed);
  };
  EXPECT_THAT(refusal({{"w_gate_up", {kF16, {4, 8, 64}}}}), HasSubstr("[G,2I,H] = [4,16,64]"));
  EXPECT_THAT(refusal({{"w_down", {kF16, {4, 8, 64}}}}), HasSubstr("[G,H,I]"));
  EXPECT_THAT(refusal({{"w_down", {kF32, {4, 64, 8}}}}), HasSubstr("expected dtype f16"));
  EXPECT_THAT(refusal({{"weights", {kF32, {9, 3}}}}), HasSubstr("[T,k] = [9,2]"));
  EXPECT_THAT(refusal({{"w_gate_up", {kE4M3, {4, 16, 64}}}}),
              HasSubstr("'w_gate_up_scale' is missing"));
  EXPECT_THAT(refusal({{"w_down", {kE4M3, {4, 64, 8}}}, {"w_down_scale", {kE8M0, {4, 64, 0}}}}),
              HasSubstr("multiple of 32"));
}

}  // namespace
}  // namespace kernelserve
