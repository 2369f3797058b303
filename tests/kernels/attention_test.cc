// What the selftest's cases leave open about attention and kv_append: values worked out on paper,
// the messages for bad calls, the index arithmetic, and many more random shapes.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <set>

#include "kernels/harness/rng.h"
#include "kernels/harness/selftest.h"
#include "kernels/lib/attention/sequence.h"
#include "kernels/lib/attention/testing/scenario.h"
#include "kernels/ops/attention/reference.h"
#include "tests/kernels/small_calls.h"

namespace kernelserve::attention {
namespace {

using enum DType;
using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::HasSubstr;

// Two queries that weigh four keys alike, so that each result is the mean of what it sees.
std::vector<float> Means(const Attrs& attrs, std::vector<CaseInput> inputs = {},
                         const char* result = "out") {
  inputs.push_back(Given("q", {1, 2, 1, 1}, {0, 0}));
  inputs.push_back(Given("k", {1, 4, 1, 1}, {1, 1, 1, 1}));
  inputs.push_back(Given("v", {1, 4, 1, 1}, {1, 3, 8, 20}));
  return OnCpu("attention", {.inputs = inputs, .attrs = attrs, .outputs = {"lse"}}, result);
}

TEST(AttentionTest, PlacesTheDiagonal) {
  EXPECT_THAT(Means({}), ElementsAre(8, 8));
  EXPECT_THAT(Means({{"causal", true}}), ElementsAre(4, 8));
  EXPECT_THAT(Means({{"causal", true}, {"causal_align", "top_left"}}), ElementsAre(1, 2));
  EXPECT_THAT(Means({{"window_left", 1}, {"window_right", 0}}), ElementsAre(5.5, 14));
  EXPECT_THAT(Means({{"window_right", 1}, {"causal_align", "top_left"}}), ElementsAre(2, 4));
  EXPECT_THAT(Means({{"causal", true}}, {Given("kv_lens", {1}, {3}, kI32)}), ElementsAre(2, 4));
}

TEST(AttentionTest, RowWithoutKeysIsZeroWithMinusInfinity) {
  const CaseInput mask = Given("mask", {2, 4}, {0, 0, 0, 0, 1, 0, 1, 0}, kBool);
  EXPECT_THAT(Means({}, {mask}), ElementsAre(0, 4.5));
  EXPECT_THAT(Means({}, {mask}, "lse"),
              ElementsAre(-std::numeric_limits<float>::infinity(), FloatEq(std::log(2.0F))));
}

TEST(AttentionTest, ScalesThenCapsThenAddsTheMask) {
  const Case test = {.inputs = {Given("q", {1, 1, 1, 1}, {3}), Given("k", {1, 1, 1, 1}, {2}),
                                Given("v", {1, 1, 1, 1}, {1}), Given("mask", {}, {10})},
                     .attrs = {{"scale", 0.5}, {"softcap", 2.0}},
                     .outputs = {"lse"}};
  EXPECT_THAT(OnCpu("attention", test, "lse"), ElementsAre(FloatEq(2 * std::tanh(1.5F) + 10)));
}

TEST(AttentionTest, FollowsKvIndexAndThenTheBlockTable) {
  const Case test = {
      .inputs = {Given("q", {2, 1, 1, 1}, {0, 0}), Given("k", {3, 2, 1, 1}, {0, 0, 0, 0, 0, 0}),
                 Given("v", {3, 2, 1, 1}, {1, 2, 30, 40, 500, 699}),
                 Given("block_table", {2, 2}, {1, -1, 2, 0}, kI32),
                 Given("kv_index", {2}, {1, 0}, kI32), Given("kv_lens", {2}, {3, 2}, kI32)}};
  EXPECT_THAT(OnCpu("attention", test, "out"), ElementsAre(400, 35));
}

TEST(KvAppendTest, SkipsAndLetsTheLastTokenWin) {
  const Case test = {.inputs = {Given("k", {4, 1, 1}, {1, 2, 3, 4}),
                                Given("v", {4, 1, 1}, {5, 6, 7, 8}),
                                Given("k_cache", {2, 2, 1, 1}, {9, 9, 9, 9}),
                                Given("v_cache", {2, 2, 1, 1}, {9, 9, 9, 9}),
                                Given("slots", {4}, {3, -1, 3, 0}, kI32)}};
  EXPECT_THAT(OnCpu("kv_append", test, "k_cache"), ElementsAre(4, 9, 9, 3));
  EXPECT_THAT(OnCpu("kv_append", test, "v_cache"), ElementsAre(8, 9, 9, 7));
}

NamedSpecs Inputs(NamedSpecs changed = {}) {
  changed.insert(
      {{"q", {kF16, {2, 3, 4, 8}}}, {"k", {kF16, {2, 5, 2, 8}}}, {"v", {kF16, {2, 5, 2, 6}}}});
  return changed;
}

TEST(AttentionTest, NamesWhatIsWrongWithAShape) {
  const TensorSpec lengths = {kI32, {2}};
  const std::vector<std::pair<NamedSpecs, const char*>> calls = {
      {{{"q", {kF16, {3, 4, 8}}}}, "'q' is f16[3,4,8]; expected rank 4, [B,Sq,Hq,D]"},
      {{{"k", {kF32, {2, 5, 2, 8}}}}, "expected dtype f16"},
      {{{"k", {kF16, {2, 5, 2, 7}}}}, "a head size of 8"},
      {{{"v", {kF16, {2, 4, 2, 6}}}}, "[2,5,2,6]"},
      {{{"v", {kF16, {2, 5, 2, 1025}}}}, "at most 1024"},
      {{{"q", {kF16, {2, 3, 5, 8}}}}, "Hk divides q's 5 heads"},
      {{{"q", {kF16, {7, 3, 4, 8}}}}, "7 sequences, as q has, or a kv_index"},
      {{{"mask", {kBool, {5, 3}}}}, "[B,Hq,Sq,Sk] = [2,4,3,5]"},
      {{{"mask", {kBool, {1, 2, 4, 3, 5}}}}, "'mask' is bool[1,2,4,3,5]"},
      {{{"kv_lens", {kI32, {3}}}}, "[B] = [2]"},
      {{{"kv_index", {kI32, {2, 1}}}}, "[B] = [2]"},
      {{{"cu_seqlens_q", {kI32, {3}}}}, "[Tq,Hq,D], as cu_seqlens_q is given"},
      {{{"q", {kF16, {6, 4, 8}}}, {"cu_seqlens_q", {kI32, {0}}}}, "at least one offset"},
      {{{"block_table", {kI32, {2, 9}}}}, "without kv_lens"},
      {{{"block_table", {kI32, {3, 9}}}, {"kv_lens", lengths}}, "'block_table' is i32[3,9]"},
      {{{"block_table", {kI32, {2, 9}}}, {"cu_seqlens_k", {kI32, {3}}}}, "one at most"},
  };
  for (const auto& [inputs, message] : calls) {
    EXPECT_THAT(Refusal("attention", Inputs(inputs)), HasSubstr(message));
  }
}

TEST(AttentionTest, NamesWhatIsWrongWithAnAttribute) {
  const auto refusal = [](const Attrs& attrs) { return Refusal("attention", Inputs(), attrs); };
  EXPECT_THAT(refusal({{"window_left", -2}}), HasSubstr("'window_left' is -2"));
  EXPECT_THAT(refusal({{"softcap", -1.0}}), HasSubstr("'softcap' is -1"));
  EXPECT_THAT(refusal({{"scale", 1e300}}), HasSubstr("'scale'"));
  EXPECT_THAT(refusal({{"max_seqlen_k", -1}}), HasSubstr("expected 0 or more"));
  EXPECT_THAT(refusal({{"layout", "sbhd"}}), HasSubstr("bhsd"));
}

TEST(KvAppendTest, NamesWhatIsWrongWithAShape) {
  const auto refusal = [](NamedSpecs changed) {
    changed.insert({{"k", {kF16, {3, 2, 8}}},
                    {"v", {kF16, {3, 2, 6}}},
                    {"k_cache", {kF16, {9, 4, 2, 8}}},
                    {"v_cache", {kF16, {9, 4, 2, 6}}},
                    {"slots", {kI64, {3}}}});
    return Refusal("kv_append", changed);
  };
  EXPECT_THAT(refusal({{"k", {kF16, {3, 16}}}}), HasSubstr("[T,Hk,D] or [B,S,Hk,D]"));
  EXPECT_THAT(refusal({{"k", {kF16, {3, 4, 8}}}}), HasSubstr("2 heads of size 8"));
  EXPECT_THAT(refusal({{"v", {kF32, {3, 2, 6}}}}), HasSubstr("expected dtype f16"));
  EXPECT_THAT(refusal({{"v", {kF16, {3, 2, 8}}}}), HasSubstr("[3,2,6]"));
  EXPECT_THAT(refusal({{"k_cache", {kF16, {36, 2, 8}}}}), HasSubstr("[pages,page,Hk,D]"));
  EXPECT_THAT(refusal({{"v_cache", {kF16, {8, 4, 2, 6}}}}), HasSubstr("[9,4,2,6]"));
  EXPECT_THAT(refusal({{"slots", {kI64, {4}}}}), HasSubstr("[T] = [3]"));
}

TEST(AttentionTest, CountsOnlyVisiblePairs) {
  constexpr double kPerPair = 2 * 2 * 4 * (8 + 6);
  const auto flops = [](const Attrs& attrs) {
    return Make("attention", Inputs(), attrs)->cost.flops;
  };
  EXPECT_EQ(flops({}), 15 * kPerPair);
  EXPECT_EQ(flops({{"causal", true}}), 12 * kPerPair);
  EXPECT_EQ(flops({{"causal", true}, {"window_left", 1}}), 6 * kPerPair);
  EXPECT_EQ(flops({{"window_left", 0}, {"causal_align", "top_left"}}), 12 * kPerPair);
}

TEST(AttentionTest, WorkspaceDoesNotGrowWithTheLengths) {
  const auto workspace = [](int64_t length) {
    const TensorSpec spec = {kF32, {1, length, 1, 64}};
    const Problem problem = *Make("attention", {{"q", spec}, {"k", spec}, {"v", spec}});
    return Registry::Global().Select(problem, MakeCpuDevice()->info())->plan.workspace_bytes;
  };
  EXPECT_EQ(workspace(1 << 20), workspace(1 << 10));
}

TEST(SequenceTest, TilesCoverEachPackedRowOnce) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    Rng rng(seed);
    const QueryTiling tiling = {rng.Between(1, 16), rng.Between(1, 5)};
    std::vector<int64_t> offsets = {0};
    for (int64_t i = rng.Between(0, 9); i > 0; --i) {
      offsets.push_back(offsets.back() + (rng.OneIn(3) ? 0 : rng.Between(1, 20)));
    }
    Params p = {.batch = std::ssize(offsets) - 1, .q_tokens = offsets.back()};
    p.max_queries = p.q_tokens;
    p.cu_seqlens_q = {offsets.data(), true, true};

    std::multiset<int64_t> rows;
    for (int64_t i = 0; i < tiling.Count(p); ++i) {
      const auto [index, first] = tiling.Locate(p, i);
      const Sequence s = ResolveSequence(p, index);
      const int64_t end = std::min(first + tiling.tile_rows, s.queries * tiling.rows_per_query);
      for (int64_t row = first; row < end; ++row)
        rows.insert(s.q_start * tiling.rows_per_query + row);
    }
    ASSERT_EQ(std::ssize(rows), p.q_tokens * tiling.rows_per_query) << "seed " << seed;
    ASSERT_EQ(std::ranges::adjacent_find(rows), rows.end()) << "seed " << seed;
  }
}

// Whatever the index inputs hold, the kernel stays inside its guarded buffers.
TEST(AttentionTest, WildIndicesAreRefusedOrHarmless) {
  int refused = 0;
  for (uint64_t seed = 0; seed < 150; ++seed) {
    Case test = MakeCase(RandomScenario(seed));
    for (CaseInput& input : test.inputs) {
      if (IsFloat(input.spec.dtype) || input.name == "mask") continue;
      input.fill = [seed, sound = input.fill](int64_t i) {
        Rng rng(seed * 1000 + i);
        return rng.OneIn(4) ? rng.Pick({-0x1p63, -1.0, 0.0, 7.0, 0x1p31, 0x1p63}) : sound(i);
      };
    }
    const HostTensors inputs = MakeInputs(test);
    const Status status =
        RunCall(*MakeCpuDevice(), *MakeCall("attention", ViewsOf(inputs), test.attrs)).status();
    refused += status.ok() ? 0 : 1;
    EXPECT_TRUE(status.ok() || status.code() == StatusCode::kInvalidArgument) << status;
  }
  EXPECT_GT(refused, 50);
}

TEST(AttentionTest, RandomShapesMatchTheReference) {
  const auto cases = [] {
    std::vector<Case> all;
    for (uint64_t seed = 1000; seed < 1200; ++seed) all.push_back(MakeCase(RandomScenario(seed)));
    return all;
  };
  const std::vector<OpSuite> suites = {{.op = "attention", .cases = cases, .reference = Reference}};
  const SelftestResult result = *RunSuites(*MakeCpuDevice(), suites, {});
  EXPECT_EQ(result.outcomes.size(), 200);
  for (const CaseOutcome& outcome : result.outcomes) {
    EXPECT_EQ(outcome.kernel, "attention.cpu");
    EXPECT_EQ(outcome.kind, CaseOutcome::Kind::kPassed) << outcome;
  }
}

}  // namespace
}  // namespace kernelserve::attention
