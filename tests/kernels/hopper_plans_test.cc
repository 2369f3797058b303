// What the Hopper kernels plan. Planning needs their library but no card, so these run anywhere.
#include <gtest/gtest.h>

#include "kernels/backends/open_device.h"
#include "kernels/core/registry.h"
#include "tests/kernels/small_calls.h"

namespace kernelserve {
namespace {

constexpr DType kBF16 = DType::kBF16;

class HopperPlans : public testing::Test {
 protected:
  void SetUp() override {
    std::ignore = OpenDevice("cuda");  // Registers the kernels, even where it finds no card.
    if (Registry::Global().Kernels("attention", h100_).empty())
      GTEST_SKIP() << "built without CUDA";
  }

  PlannedKernel Choose(const std::string& op, const NamedSpecs& inputs, const Attrs& attrs = {},
                       int64_t workspace_limit = PlanOptions().workspace_limit) const {
    const Result<Problem> problem = Make(op, inputs, attrs);
    EXPECT_TRUE(problem.ok()) << problem.status();
    return *Registry::Global().Select(*problem, h100_, "", workspace_limit);
  }

  std::string AttentionKernel(DType dtype, int64_t queries) const {
    const TensorSpec keys = {dtype, {4, 8192, 8, 128}};
    return Choose("attention", {{"q", {dtype, {4, queries, 32, 128}}}, {"k", keys}, {"v", keys}})
        .kernel->name;
  }

 private:
  DeviceInfo h100_ = {.backend = Backend::kCuda,
                      .id = "cuda:0",
                      .arch = "sm_90",
                      .processors = 132,
                      .memory_bytes = int64_t{80} << 30,
                      .cache_bytes = 50 << 20,
                      .shared_memory_bytes = 227 << 10,
                      .f32_flops_per_second = 67e12,
                      .bytes_per_second = 3.35e12};
};

NamedSpecs TriMulInputs(int64_t n, int64_t d, int64_t h) {
  NamedSpecs inputs = {{"x", {kBF16, {1, n, n, d}}},
                       {"norm.weight", {kBF16, {d}}},
                       {"to_out_norm.weight", {kBF16, {h}}},
                       {"to_out.weight", {kBF16, {d, h}}}};
  for (const char* name : {"left_proj", "right_proj", "left_gate", "right_gate", "out_gate"}) {
    inputs[StrCat(name, ".weight")] = {kBF16, {h, d}};
  }
  return inputs;
}

TEST_F(HopperPlans, AttentionGoesByQueriesAndDType) {
  EXPECT_EQ(AttentionKernel(kBF16, 1), "attention.sm90_decode");
  EXPECT_EQ(AttentionKernel(DType::kF16, 16), "attention.sm90_decode");
  EXPECT_EQ(AttentionKernel(kBF16, 8192), "attention.sm90");
  EXPECT_EQ(AttentionKernel(DType::kF32, 1), "attention.portable");
}

TEST_F(HopperPlans, TriMulFallsBackForOtherWidthsAndForExact) {
  EXPECT_EQ(Choose("trimul", TriMulInputs(100, 768, 64)).kernel->name, "trimul.sm90");
  EXPECT_EQ(Choose("trimul", TriMulInputs(100, 96, 64)).kernel->name, "trimul.portable");
  EXPECT_EQ(Choose("trimul", TriMulInputs(100, 128, 128), {{"precision", "exact"}}).kernel->name,
            "trimul.portable");
}

TEST_F(HopperPlans, TriMulTakesThreeHalfTensorsAndTheStoredGate) {
  constexpr int64_t kPairs = int64_t{1001} * 1024;
  EXPECT_EQ(Choose("trimul", TriMulInputs(1001, 128, 128)).plan.workspace_bytes, 6 * kPairs * 128);
  EXPECT_EQ(Choose("trimul", TriMulInputs(1001, 384, 128)).plan.workspace_bytes, 8 * kPairs * 128);
}

TEST_F(HopperPlans, TriMulWorksInSlicesWhenMemoryIsShort) {
  constexpr int64_t kLimit = int64_t{4} << 30;
  const PlannedKernel chosen = Choose("trimul", TriMulInputs(4096, 128, 128), {}, kLimit);
  EXPECT_EQ(chosen.kernel->name, "trimul.sm90");
  EXPECT_LE(chosen.plan.workspace_bytes, kLimit);
}

}  // namespace
}  // namespace kernelserve
