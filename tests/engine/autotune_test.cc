// space="full" and profiles, on a simulated clock.
#include "kernels/backends/sections.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

// Adds `race`. Each kernel takes a simulated time, in two launches, and writes that time.
class Tuning : public ::testing::Test {
 protected:
  void SetUp() override {
    rig_.device->simulated_micros = 1;
    const auto infer = [](const Problem&) { return Inferred{{IntsSpec(1)}}; };
    ASSERT_TRUE(Ok(rig_.ops.registry().AddOp(
        {"race", "", {}, {{"out", ""}}, {{"n", AttrType::kInt, int64_t{0}, ""}}, infer})));
    Add("usual", kTunedPriority, {{"", 100}, {"near", 99}});
    Add("other", kPortablePriority, {{"", 120}, {"best", 70}});
    Add("untried", kUntriedPriority, {{"", 10}});
  }

  void Add(const std::string& name, int priority, const std::map<std::string, uint8_t>& micros) {
    Kernel kernel = {.op = "race", .name = "race." + name, .priority = priority};
    for (const auto& [config, time] : micros) {
      if (!config.empty()) kernel.configs.push_back(config);
    }
    kernel.plan = [this, micros](const Problem&, const DeviceInfo&, const PlanOptions& options) {
      const uint8_t time = micros.at(options.config);
      const auto pack = [time](const LaunchArgs& args) {
        return args.stream->FillBytes(args.packed, time, 1);
      };
      const auto launch = [this, time](const LaunchArgs& args) {
        for (const auto& [part, share] : {std::pair("first", 3), std::pair("second", time - 3)}) {
          rig_.device->simulated_micros += share;
          if (args.stream->on_launch) KS_RETURN_IF_ERROR(args.stream->on_launch(part));
        }
        KS_RETURN_IF_ERROR(args.stream->FillBytes(args.outputs[0], 0, 4));
        return args.stream->CopyOnDevice(args.outputs[0], args.packed, 1);
      };
      return Plan{options.config, 0, 1e-4, launch, Packing{.bytes = 1, .pack = pack}};
    };
    ASSERT_TRUE(Ok(rig_.ops.registry().AddKernel(kernel)));
  }

  static engine::Step Race(int64_t n, bool tune = true, const std::string& kernel = {}) {
    return {.op = "race", .attrs = {{"n", n}}, .kernel = kernel, .tune = tune};
  }

  // "KERNEL:CONFIG CANDIDATES", of the last step.
  std::string Choice(const std::vector<engine::Step>& steps) {
    const Result<engine::RunResult> result = rig_.Run(steps);
    const int32_t written = InlineInts(result).at(0);
    const engine::StepResult& step = result->steps.back();
    EXPECT_EQ(step.kernel_us, written);
    return StrCat(step.kernel->name, ":", step.config, " ", step.candidates_timed);
  }

  Rig rig_{{.limits = {.tuned_problems = 2}}};
};

TEST_F(Tuning, TimesTheCandidatesOnceAndRemembersTheWinner) {
  EXPECT_EQ(Choice({Race(1)}), "race.other:best 4");
  EXPECT_EQ(Choice({Race(1)}), "race.other:best 0");
  EXPECT_EQ(Choice({Race(1, false)}), "race.usual: 0");
  EXPECT_EQ(Choice({Race(2), Race(2)}), "race.other:best 0");
}

TEST_F(Tuning, AProgramIsPlannedAgainWithItsWinners) {
  const engine::RunRequest call = {
      .call = engine::ProgramCall{.program = rig_.Store({Race(1)}), .list_steps = true}};
  for (const int candidates : {4, 0, 0}) {
    const auto result = rig_.Call(call);
    EXPECT_EQ(InlineInts(result), Ints({70}));
    EXPECT_EQ(result->steps.at(0).candidates_timed, candidates);
  }
  EXPECT_EQ(rig_.usage().plans.made, 1);
}

TEST_F(Tuning, StaysWithinANamedKernelAndIgnoresTinyGains) {
  EXPECT_EQ(Choice({Race(1, true, "usual")}), "race.usual: 2");
  EXPECT_EQ(Choice({Race(1, true, "usual:near")}), "race.usual:near 0");
  EXPECT_EQ(Choice({Race(1, true, "untried")}), "race.untried: 0");
}

TEST_F(Tuning, ForgetsTheLeastRecentlyUsed) {
  for (const int n : {1, 2, 1, 3}) Choice({Race(n)});
  EXPECT_EQ(Choice({Race(1)}), "race.other:best 0");
  EXPECT_EQ(Choice({Race(2)}), "race.other:best 4");
}

TEST_F(Tuning, AProfileSplitsEachStepsTime) {
  const auto result =
      rig_.Start({.steps = {Race(1), Iota(1)}, .profile = true}, rig_.caller()).Get();
  ASSERT_TRUE(Ok(result.status()));
  std::string text;
  for (const engine::StepResult& step : result->steps) {
    for (const auto& [name, micros] : step.launches) text += StrCat(name, "=", micros, " ");
  }
  EXPECT_EQ(text, "first=3 second=67 iota.fake=0 ");
  EXPECT_TRUE(rig_.Run({Race(1)})->steps[0].launches.empty());
}

TEST_F(Tuning, AProfileAddsUpEachStepsSections) {
  static const SectionCounters kTicks = {{{1, 20, 0, 0}, {2, 0, 0, 300}}};
  Kernel marked = {.op = "race", .name = "race.marked", .priority = kUntriedPriority};
  marked.plan = [](const Problem& problem, const DeviceInfo&, const PlanOptions&) {
    const int64_t bytes = problem.GetInt("n") * int64_t{sizeof(kTicks.ticks[0])};
    return Plan{.estimated_seconds = 1e-4, .launch = [bytes](const LaunchArgs& args) -> Status {
                  KS_ASSIGN_OR_RETURN(SectionCounters* const counters, SectionScope::Counters());
                  if (counters != nullptr) {
                    KS_RETURN_IF_ERROR(args.stream->CopyToDevice(counters, &kTicks, bytes));
                  }
                  return args.stream->FillBytes(args.outputs[0], 0, 4);
                }};
  };
  ASSERT_TRUE(Ok(rig_.ops.registry().AddKernel(marked)));
  const auto sections = [&](int64_t rows, int64_t next_rows, bool profile) {
    std::vector steps = {Race(rows, false, "marked"), Iota(1), Race(next_rows, false, "marked")};
    const auto result = rig_.Start({.steps = steps, .profile = profile}, rig_.caller()).Get();
    std::string text;
    for (const engine::StepResult& step : result->steps) {
      for (const auto& [name, ticks] : step.sections) text += StrCat(name, "=", ticks, " ");
      text += "|";
    }
    return text;
  };
  EXPECT_EQ(sections(2, 1, true), "load=3 mma=20 epilogue=300 ||load=1 mma=20 |");
  EXPECT_EQ(sections(1, 2, true), "load=1 mma=20 ||load=3 mma=20 epilogue=300 |");
  EXPECT_EQ(sections(2, 2, false), "|||");
}

}  // namespace
}  // namespace kernelserve::testing
