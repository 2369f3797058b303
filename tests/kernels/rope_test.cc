// What rope does to its caches around errors, which the selftest does not look at.
#include <gmock/gmock.h>

#include <algorithm>
#include <memory>
#include <span>

#include "kernels/harness/fills.h"
#include "kernels/harness/guarded_runner.h"
#include "kernels/harness/sampling.h"
#include "tests/kernels/devices.h"
#include "tests/kernels/small_calls.h"

namespace kernelserve {
namespace {

using ::testing::HasSubstr;

class Rope : public OnDevice {
 protected:
  struct Outcome {
    Status reported;
    uint32_t code = 0;
    std::vector<std::byte> caches;
  };

  // Three sequences have one token each, and two pages of four slots.
  static Case Decode(const std::vector<double>& positions, double second_page = 2) {
    const TensorSpec cache = {DType::kBF16, {6, 4, 2, 64}};
    return {.inputs = {{"qkv", {DType::kBF16, {3, 1, int64_t{24} * 64}}},
                       Given("positions", {3, 1}, positions, DType::kI32),
                       {"cos_sin", {DType::kF32, {10, 64}}},
                       {"k_cache", cache},
                       {"v_cache", cache},
                       Given("block_table", {3, 2}, {0, 1, second_page, 3, 4, 5}, DType::kI32)},
            .attrs = {{"q_heads", int64_t{20}}, {"kv_heads", int64_t{2}}}};
  }

  Outcome Run(const Case& test, EarlierErrors earlier = {}, uint32_t constant_inputs = 0) {
    const HostTensors inputs = MakeInputs(test);
    const HostCall call = *MakeCall("rope", ViewsOf(inputs), test.attrs);
    const PlannedKernel planned = *Registry::Global().Select(call.problem, device().info(), "");
    EXPECT_EQ(planned.kernel->name, GetParam() == "cpu" ? "rope.cpu" : "rope.portable");
    EXPECT_TRUE(planned.plan.skips_after_error);
    const ErrorWord* word = nullptr;
    Plan plan = planned.plan;
    plan.skips_after_error = false;  // The earlier errors are this test's, and not the runner's.
    plan.launch = [&](LaunchArgs args) {
      word = args.error;
      args.earlier = earlier;
      args.constant_inputs = constant_inputs;
      return planned.plan.launch(args);
    };
    const std::unique_ptr<GuardedRunner> runner = *GuardedRunner::Create(device());
    EXPECT_TRUE(runner->Load(call).ok());
    const RunReport report = *runner->Run(plan, 1);
    EXPECT_THAT(report.faults, ::testing::IsEmpty());
    const TensorSpec& cache = inputs.at("k_cache").spec();
    Outcome outcome = {report.reported, word->code, std::vector<std::byte>(2 * cache.bytes())};
    for (const int i : {0, 1}) {
      EXPECT_TRUE(runner
                      ->FetchRows(1 + i, SampleRows(cache, kMaxElements),
                                  &outcome.caches[i * cache.bytes()])
                      .ok());
    }
    return outcome;
  }
};

INSTANTIATE_TEST_SUITE_P(All, Rope, ::testing::Values("cpu", "gpu", "emulator"), ParameterAsName);

TEST_P(Rope, AppendsNothingForABadToken) {
  const Outcome without = Run(Decode({1, -1, 6}));
  ASSERT_TRUE(without.reported.ok()) << without.reported;
  ASSERT_NE(without.caches, Run(Decode({1, 2, 6})).caches);
  for (const Case& bad : {Decode({1, 10, 6}), Decode({1, 8, 6}), Decode({1, -2, 6}),
                          Decode({1, 2, 6}, 6), Decode({1, 2, 6}, -1)}) {
    const Outcome outcome = Run(bad);
    EXPECT_THAT(outcome.reported.message(), HasSubstr("; expected one of the"));
    EXPECT_EQ(outcome.caches, without.caches) << outcome.reported;
  }
}

TEST_P(Rope, ChangesNothingAfterAnEarlierError) {
  constexpr int kWords = 300;
  const Memory memory = *device().AllocatePinned(kWords * sizeof(ErrorWord));
  const std::span words(static_cast<ErrorWord*>(memory.get()), kWords);
  std::ranges::fill(words, ErrorWord());
  const Case test = Decode({1, 2, 6});
  const Outcome appended = Run(test);
  const Outcome untouched = Run(Decode({-1, -1, -1}));
  // Constant inputs let the GPU's kernel look everything up before it waits.
  for (const uint32_t constant_inputs : {0U, ~1U}) {
    const Outcome clean = Run(test, {words.data(), kWords}, constant_inputs);
    EXPECT_EQ(clean.code, 0);
    EXPECT_EQ(clean.caches, appended.caches);
    for (const int failed : {0, 70, kWords - 1}) {
      words[failed].code = 1;
      const Outcome skipped = Run(test, {words.data(), kWords}, constant_inputs);
      EXPECT_EQ(skipped.code, kSkipped);
      EXPECT_EQ(skipped.caches, untouched.caches);
      words[failed].code = 0;
    }
  }
}

}  // namespace
}  // namespace kernelserve
