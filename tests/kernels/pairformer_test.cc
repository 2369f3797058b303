#include <gtest/gtest.h>

#include "tests/kernels/small_calls.h"

namespace kernelserve {
namespace {

using enum DType;

// The selftest cannot ask for this, since attention's own workspace grows with the CPU's threads.
TEST(Pairformer, WithNoWorkspaceToSpareRowsGoOneAtATime) {
  const auto cpu = MakeCpuDevice();
  for (const std::string op :
       {"triangle_attention", "triangle_attention_core", "transition", "attention_pair_bias",
        "pair_bias", "gated_attention", "triangle_attention_block"}) {
    for (const Case& test : (*FindSuite(op))->cases()) {
      if (test.tier != Tier::kSmall || !test.error.empty()) continue;
      const HostTensors inputs = MakeInputs(test);
      const HostCall call = *MakeCall(op, ViewsOf(inputs), test.attrs);
      const Result<CallResults> ran = RunCall(*cpu, call, "", 0);
      ASSERT_TRUE(ran.ok()) << test.name << ": " << ran.status();
      EXPECT_EQ(ran->kernel, op + ".cpu");
      EXPECT_EQ(CheckResults(call, ViewsOf(ran->results)).message(), "") << test.name;
    }
  }
}

TEST(Pairformer, AHiddenKeyCountsOnlyWhereAllAreHidden) {
  const Case test = {
      .inputs = {Given("q", {1, 2, 1, 1, 1}, {5, 5}), Given("k", {1, 2, 1, 2, 1}, {1, 9, 1, 9}),
                 Given("v", {1, 2, 1, 2, 1}, {2, 4, 2, 4}), Given("bias", {1, 1, 1, 1, 2}, {0, 7}),
                 Given("mask", {1, 2, 1, 1, 2}, {1, 0, 0, 0}, kBool)}};
  EXPECT_EQ(OnCpu("triangle_attention_core", test), (std::vector<float>{2, 3}));
}

TEST(Pairformer, FourThousandTokensNeedLessWorkspaceThanThePairsTake) {
  const TensorSpec x = {kBF16, {4096, 4096, 128}};
  NamedSpecs inputs = {{"x", x},
                       {"mask", {kBool, {4096, 4096}}},
                       {"norm.weight", {kF32, {128}}},
                       {"bias_proj.weight", {kF32, {4, 128}}}};
  for (const char* name : {"q_proj", "k_proj", "v_proj", "gate", "to_out"}) {
    inputs[StrCat(name, ".weight")] = {kF32, {128, 128}};
  }
  const Result<PlannedKernel> planned =
      Registry::Global().Select(*Make("triangle_attention", inputs), MakeCpuDevice()->info());
  EXPECT_LT(planned->plan.workspace_bytes, x.bytes());
}

}  // namespace
}  // namespace kernelserve
