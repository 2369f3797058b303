// What the selftest's cases leave open about gemm and grouped_gemm: values worked out on paper,
// the messages for bad calls, and the properties of the index arithmetic.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/harness/rng.h"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/params.h"
#include "kernels/ops/gemm/op.h"
#include "tests/kernels/small_calls.h"

namespace kernelserve {
namespace {

using enum DType;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;

TEST(GemmTest, AppliesTheEpilogueInOrder) {
  // The products are [5,-1] and [11,-1].
  const Case test = {
      .inputs = {Given("a", {2, 1, 2}, {1, 2, 3, 4}), Given("b", {2, 2}, {1, 2, 1, -1}),
                 Given("c", {3, 2}, {1, 0, 9, 9, -1, 1}), Given("c_index", {2}, {2, 0}, kI32),
                 Given("y", {2}, {1, -2})},
      .attrs = {{"trans_b", true}, {"alpha", 2.0}, {"beta", 3.0}, {"activation", "relu"}}};
  EXPECT_THAT(OnCpu("gemm", test), ElementsAre(14, -1, 50, 0));
}

TEST(GemmTest, ActivationsHaveTheirUsualValues) {
  const auto at_one = [](const char* activation) {
    return OnCpu("gemm", {.inputs = {Given("a", {1, 1}, {1}), Given("b", {1, 1}, {1})},
                          .attrs = {{"activation", activation}}})[0];
  };
  EXPECT_THAT(at_one("gelu"), FloatNear(0.8413447F, 1e-6F));
  EXPECT_THAT(at_one("gelu_tanh"), FloatNear(0.8411920F, 1e-6F));
  EXPECT_THAT(at_one("silu"), FloatNear(0.7310586F, 1e-6F));
}

TEST(GemmTest, NamesWhatIsWrongWithACall) {
  const auto refusal = [](NamedSpecs changed) {
    changed.insert({{"a", {kF16, {2, 3, 4}}}, {"b", {kF16, {4, 5}}}});
    return Refusal("gemm", changed);
  };
  EXPECT_THAT(refusal({{"a", {kF16, {4}}}}), HasSubstr("'a' is f16[4]; expected rank 2 or more"));
  EXPECT_THAT(refusal({{"b", {kF32, {4, 5}}}}), HasSubstr("expected dtype f16"));
  EXPECT_THAT(refusal({{"b", {kF16, {6, 5}}}}), HasSubstr("[...,K,N] with K = 4"));
  EXPECT_THAT(refusal({{"b", {kF16, {5, 4}}}}), HasSubstr("trans_b"));
  EXPECT_THAT(refusal({{"b", {kF16, {3, 4, 5}}}}), HasSubstr("batch sizes that broadcast"));
  EXPECT_THAT(refusal({{"c", {kF16, {3}}}}), HasSubstr("'c' is f16[3]"));
  EXPECT_THAT(refusal({{"y", {kF16, {2, 2, 3, 5}}}}), HasSubstr("'y' is f16[2,2,3,5]"));
  EXPECT_THAT(refusal({{"c_index", {kI32, {2}}}}), HasSubstr("needs input 'c'"));
  EXPECT_THAT(refusal({{"c", {kF16, {7, 5}}}, {"c_index", {kI32, {3}}}}), HasSubstr("[B] = [2]"));
  EXPECT_THAT(refusal({{"c", {kF16, {}}}, {"c_index", {kI32, {2}}}}), HasSubstr("a stack"));
  EXPECT_THAT(refusal({{"a", {kF16, {int64_t{1} << 40, 0}}}, {"b", {kF16, {0, int64_t{1} << 40}}}}),
              HasSubstr("output 'out'"));
}

TEST(GemmTest, MergedBatchAxesReachTheSameMatrices) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Rng rng(seed);
    Shape a = {2, 3};
    Shape b = {3, 5};
    for (int64_t axes = rng.Between(0, gemm::kMaxBatchRank); axes > 0; --axes) {
      const int64_t size = rng.Between(1, 3);
      a.insert(a.begin(), rng.OneIn(3) ? 1 : size);
      b.insert(b.begin(), rng.OneIn(3) ? 1 : size);
    }
    const Problem problem = *Make("gemm", {{"a", {kF32, a}}, {"b", {kF32, b}}});
    const Shape& out = problem.output(0).shape;
    const gemm::Params params = gemm::ParamsOf(problem);
    const auto offset_in = [&](const Shape& input, int64_t batch) {
      const Shape strides = BroadcastStrides(input, out);
      int64_t offset = 0;
      for (auto axis = std::ssize(out) - 3; axis >= 0; batch /= out[axis--]) {
        offset += batch % out[axis] * strides[axis];
      }
      return offset;
    };
    for (int64_t batch = 0; batch < params.batch; ++batch) {
      ASSERT_EQ(params.BatchOffset(params.a, batch), offset_in(a, batch)) << problem.ToString();
      ASSERT_EQ(params.BatchOffset(params.b, batch), offset_in(b, batch)) << problem.ToString();
    }
  }
}

TEST(GemmTest, ALinearLayerIsOneTallGemm) {
  const gemm::Params params = gemm::FoldBatchIntoRows(gemm::ParamsOf(
      *Make("gemm", {{"a", {kF16, {2, 3, 4, 5}}}, {"b", {kF16, {5, 6}}}, {"c", {kF16, {6}}}})));
  EXPECT_EQ(params.batch, 1);
  EXPECT_EQ(params.m, 24);
}

TEST(GemmTest, CpuWorkspaceDoesNotGrowWithTheProblem) {
  const auto workspace = [](int64_t size, int64_t limit) {
    const TensorSpec square = {kBF16, {size, size}};
    return Registry::Global()
        .Select(*Make("gemm", {{"a", square}, {"b", square}}), MakeCpuDevice()->info(), {}, limit)
        ->plan.workspace_bytes;
  };
  EXPECT_EQ(workspace(1 << 13, int64_t{1} << 40), workspace(1 << 20, int64_t{1} << 40));
  EXPECT_LE(workspace(1 << 20, 2 << 20), 2 << 20);
}

TEST(GroupedGemmTest, GivesEachExpertItsRows) {
  const Case test = {.inputs = {Given("x", {3, 2}, {1, 2, 3, 4, 5, 6}),
                                Given("w", {3, 2}, {1, 1, 9, 9, 1, -2}),
                                Given("split_sizes", {3}, {1, 0, 2}, kI64)}};
  EXPECT_THAT(OnCpu("grouped_gemm", test), ElementsAre(3, -5, -7));
}

TEST(GroupedGemmTest, RowsAfterTheLastExpertGiveZerosAndNoGradient) {
  const CaseInput x = Given("x", {3, 1}, {2, 3, NAN});
  const CaseInput sizes = Given("split_sizes", {2}, {1, 1}, kI32);
  EXPECT_THAT(OnCpu("grouped_gemm", {.inputs = {x, Given("w", {2, 1}, {5, 7}), sizes}}),
              ElementsAre(10, 21, 0));
  EXPECT_THAT(
      OnCpu("grouped_gemm_wgrad", {.inputs = {x, Given("d_out", {3, 1}, {5, 7, NAN}), sizes}}),
      ElementsAre(10, 21));
}

TEST(GroupedGemmTest, NamesWhatIsWrongWithACall) {
  const auto refusal = [](NamedSpecs changed, const Attrs& attrs = {}) {
    changed.insert({{"x", {kF16, {9, 4}}}, {"w", {kF16, {3, 5, 4}}}, {"split_sizes", {kI32, {3}}}});
    return Refusal("grouped_gemm", changed, attrs);
  };
  EXPECT_THAT(refusal({{"x", {kF16, {1, 9, 4}}}}), HasSubstr("expected rank 2"));
  EXPECT_THAT(refusal({{"w", {kF16, {2, 5, 4}}}}), HasSubstr("with G = 3"));
  EXPECT_THAT(refusal({{"w", {kF16, {16, 4}}}}), HasSubstr("[G*N,K]"));
  EXPECT_THAT(refusal({{"w", {kF16, {3, 4, 5}}}}), HasSubstr("K = 4"));
  EXPECT_THAT(refusal({{"w", {kF16, {0, 4}}}, {"split_sizes", {kI32, {0}}}}), HasSubstr("G = 0"));
  EXPECT_THAT(refusal({{"split_sizes", {kI32, {1 << 20}}}}), HasSubstr("at most 262144 experts"));
  EXPECT_THAT(refusal({}, {{"num_sms", int64_t{0}}}), HasSubstr("'num_sms' is 0"));
}

TEST(GroupedGemmTest, NumSmsStopsAtTheDevicesCount) {
  const DeviceInfo gpu = {.id = "cuda:0", .processors = 132};
  EXPECT_EQ(*grouped::UsableSms({}, gpu), 132);
  EXPECT_EQ(*grouped::UsableSms({.num_sms = 132}, gpu), 132);
  EXPECT_THAT(grouped::UsableSms({.num_sms = 133}, gpu).status().message(),
              HasSubstr("expected at most 132"));
}

TEST(GroupedGemmTest, TilesCoverEachRowOnceWithinItsExpert) {
  using grouped::GroupTable;
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Rng rng(seed);
    const int64_t tile_rows = rng.Between(1, 9);
    std::vector<grouped::GroupStart> starts = {{0, 0}};
    std::vector<int64_t> experts;
    for (int64_t group = 0, groups = rng.Between(0, 12); group < groups; ++group) {
      const int64_t size = rng.OneIn(3) ? 0 : rng.Between(1, 20);
      experts.insert(experts.end(), size, group);
      starts.push_back({std::ssize(experts), starts.back().tile + CeilDiv(size, tile_rows)});
    }
    const GroupTable table = {starts.data(), std::ssize(starts) - 1, tile_rows};
    ASSERT_LE(table.tiles(), GroupTable::MaxTiles(table.groups, std::ssize(experts), tile_rows));
    std::vector<int64_t> found;
    for (int64_t index = 0; index < table.tiles(); ++index) {
      const grouped::RowTile tile = table.Find(index);
      ASSERT_EQ(tile.first_row, std::ssize(found));
      found.insert(found.end(), tile.rows, tile.group);
    }
    ASSERT_EQ(found, experts) << "seed " << seed;
  }
}

}  // namespace
}  // namespace kernelserve
