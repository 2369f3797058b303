// What one request does: validation, steps, delivery, and its own failures.
#include <numeric>

#include "server/engine/plan/launch_timing.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;
using engine::Delivery;
using engine::InlineInput;

Ints Counting(int64_t size) {
  Ints values(size);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

TEST(Run, ChainsStepsAndReturnsTheLastOutput) {
  Rig rig;
  const auto result = rig.Run({Unary("copy", InlineInput{IntsSpec(3), 1}),
                               Multiply(From(0, "negated"), InlineInput{IntsSpec(3), 0})},
                              {Bytes({1, 10, 100}), Bytes({1, 2, 3})});
  EXPECT_EQ(InlineInts(result), Ints({-2, -40, -600}));
  EXPECT_TRUE(result->steps[0].outputs.empty());
  EXPECT_EQ(result->steps[1].kernel->name, "mul.fake");
}

TEST(Run, TakesInputsOfEverySizeAroundTheStagingChunks) {
  Rig rig;
  for (const int64_t size : {0, 1, 63, 64, 65, 262143, 262144, 262145, 1500001}) {
    const auto result = rig.Run(
        {Unary("copy", InlineInput{IntsSpec(1), 0}), Unary("copy", InlineInput{IntsSpec(size), 1})},
        {Bytes({7}), Bytes(Counting(size))});
    EXPECT_TRUE(InlineInts(result) == Counting(size)) << size;
  }
}

TEST(Run, PhasesAreWithinTheTotal) {
  Rig rig;
  const auto result =
      rig.Run({Unary("copy", InlineInput{IntsSpec(1000), 0}), Unary("copy", From(0))},
              {Bytes(Counting(1000))});
  const engine::Timing& timing = result->timing;
  for (const double phase :
       {timing.queue_us, timing.upload_us, timing.kernel_us, timing.download_us}) {
    EXPECT_GE(phase, 0);
  }
  EXPECT_LE(timing.queue_us + timing.upload_us + timing.kernel_us + timing.download_us,
            timing.total_us);
  EXPECT_DOUBLE_EQ(timing.kernel_us, result->steps[0].kernel_us + result->steps[1].kernel_us);
  EXPECT_FALSE(timing.overlapped);
}

TEST(Run, ABadStepIsNamedAndNoStepRuns) {
  Rig rig({.limits = {.steps = 16}});
  const std::string state = rig.Put({1});
  const std::vector<std::pair<engine::Step, std::string>> cases = {
      {{"nope"}, "unknown operator 'nope'"},
      {Unary("copy", Named("x")), "only a stored program's step"},
      {{.op = "iota", .label = std::string(129, 'a')}, "label has 129 bytes"},
      {{"copy"}, "input 'x' is missing"},
      {Iota(1, {{"m", true}}), "unknown attribute 'm'"},
      {Iota(-1), "negative size"},
      {Iota(int64_t{1} << 62), "overflows"},
      {{.op = "iota", .kernel = "sm90"}, "no kernel 'sm90'"},
      {Unary("copy", From(1)), "not an earlier step"},
      {Unary("copy", From(0)), "step 0 has no such output"},
      {Unary("copy", InlineInput{IntsSpec(1), 1}), "names payload 1, but the request has 1"},
      {Unary("copy", InlineInput{IntsSpec(2), 0}), "takes 8 bytes, but payload 0 has 4"},
      {Unary("copy", InlineInput{{DType::kF32, {1}}, 0}), "has dtype f32"},
      {Delivering(Iota(1), Delivery::kInline, "lse"), "unknown output 'lse'"},
      {Delivering(Delivering(Iota(1), Delivery::kInline), Delivery::kResident, "out"), "twice"},
      {{"append", {{"state", InlineInput{IntsSpec(1), 0}}}}, "must be a resident tensor"},
      {{"append", {{"state", Handle(state)}, {"digits", Handle(state)}}},
       "cannot be another input"},
  };
  for (const auto& [step, message] : cases) {
    const Status status = rig.Run({Append(state, 2), step}, {Bytes({5})}).status();
    EXPECT_TRUE(Failed(status, kInvalidArgument, message));
    EXPECT_TRUE(status.message().starts_with("step 1: ")) << status;
  }
  EXPECT_TRUE(Failed(rig.Run({}).status(), kInvalidArgument, "0 steps"));
  EXPECT_TRUE(Failed(rig.Run(std::vector(17, Iota(1))).status(), kInvalidArgument, "17 steps"));
  EXPECT_EQ(rig.ops.started, 0);
  EXPECT_EQ(rig.Get(state), Ints({1}));
}

TEST(Run, WhatCouldNeverFinishIsRefusedUpFront) {
  Rig rig({.limits = {.message_bytes = kMiB, .request_seconds = 10}});
  const int64_t huge = int64_t{1} << 44;
  const std::vector<std::pair<std::vector<engine::Step>, std::string>> cases = {
      {{Iota(1, {{"seconds", 6.0}}), Iota(1, {{"seconds", 6.0}})}, "about 12 seconds"},
      {{Iota(kMiB / 4)}, "keep it resident"},
      {{Delivering(Iota(huge), Delivery::kResident)}, "device memory"},
      {std::vector(1024, Delivering(Iota(huge), Delivery::kAuto)), "device memory"},
      {{Iota(huge), Iota(1)}, "device memory"},
      {{Iota(1, {{"workspace", std::numeric_limits<int64_t>::max()}})}, "device memory"},
  };
  for (const auto& [steps, message] : cases) {
    EXPECT_TRUE(Failed(rig.Run(steps).status(), kResourceExhausted, message));
  }
  EXPECT_EQ(rig.device->peak_bytes, 0);
  EXPECT_EQ(rig.usage().memory.resident_bytes, 0);
  EXPECT_EQ(InlineInts(rig.Run({Iota(2, {{"seconds", 9.0}})})), Ints({0, 1}));
}

TEST(Run, AShortageGivesTheWholeRequestsNeedAndWhatIsFree) {
  Rig rig({.limits = {.device_bytes = 4 * kMiB}});
  rig.Put(Ints(kMiB / 4));
  const auto shortage = [](int64_t needed) {
    return StrCat(needed, " bytes of device memory, but only ", 3 * kMiB, " of the server's");
  };
  // The first step alone is already too large.
  const Status in_scratch = rig.Run({Iota(kMiB), Iota(10 * kMiB), Iota(0)}).status();
  EXPECT_TRUE(Failed(in_scratch, kResourceExhausted, shortage(40 * kMiB)));
  EXPECT_EQ(in_scratch.reason(), ErrorReason::kNotRun);
  const std::vector kept(9, Delivering(Iota(kMiB / 2), Delivery::kResident));
  EXPECT_TRUE(Failed(rig.Run(kept).status(), kResourceExhausted,
                     shortage((18 * kMiB) + engine::BlockBytes(0))));
}

TEST(Run, AutomaticOutputsAreInlineWhileThereIsRoom) {
  Rig rig;
  const engine::Step both = Delivering(Delivering(Unary("copy", From(0)), Delivery::kAuto, "out"),
                                       Delivery::kAuto, "negated");
  const auto result =
      rig.Start({.steps = {Iota(3), both}, .max_inline_bytes = 20}, rig.caller()).Get();
  EXPECT_EQ(InlineInts(result, 0), Ints({0, 1, 2}));
  EXPECT_EQ(rig.Get(ResidentHandle(result, 1)), Ints({0, -1, -2}));
}

TEST(Run, IntermediatesAndWorkspaceShareMemory) {
  Rig rig({.limits = {.device_bytes = 4 * kMiB}});
  std::vector steps = {Iota(kMiB / 4)};
  for (uint32_t i = 0; i < 50; ++i) steps.push_back(Unary("copy", From(i), {{"workspace", kMiB}}));
  EXPECT_TRUE(InlineInts(rig.Run(steps)) == Counting(kMiB / 4));
  EXPECT_EQ(rig.device->peak_bytes, 3 * kMiB);
}

TEST(Run, AnEarlyOutputSurvivesLaterSteps) {
  Rig rig;
  const auto result =
      rig.Run({Delivering(Iota(3), Delivery::kInline), Iota(1, {{"workspace", kMiB}})});
  engine::RunResult first = *result;
  first.steps.pop_back();
  EXPECT_EQ(InlineInts(first), Ints({0, 1, 2}));
}

TEST(Run, AKernelMayUseAllOfItsWorkspaceLimit) {
  Rig rig({.limits = {.device_bytes = 8 * kMiB}});
  rig.Put(Ints(kMiB));
  EXPECT_EQ(InlineInts(rig.Run({Iota(2, {{"workspace", int64_t{-1}}})})), Ints({0, 1}));
  EXPECT_GT(rig.device->peak_bytes, 6 * kMiB);
  EXPECT_LE(rig.device->peak_bytes, 8 * kMiB);
}

TEST(Run, StepsAfterABadValueHaveNoEffect) {
  Rig rig;
  const std::string state = rig.Put({1});
  const auto run = [&](int32_t value) {
    return rig
        .Run({Append(state, 2),
              Delivering(Unary("check", InlineInput{IntsSpec(2), 0}), Delivery::kResident),
              Unary("check", From(1)), Append(state, 3)},
             {Bytes({0, value})})
        .status();
  };
  EXPECT_TRUE(Failed(run(-4), kInvalidArgument, "step 1: check: x[1] is -4"));
  EXPECT_EQ(rig.Get(state), Ints({12}));
  EXPECT_EQ(rig.usage().store.tensors, 1);
  EXPECT_TRUE(Ok(run(4)));
  EXPECT_EQ(rig.Get(state), Ints({1223}));
}

TEST(Run, TheHostWaitsMidwayOnlyForAKernelThatCannotSkip) {
  for (const bool plain : {false, true}) {
    Rig rig;
    const std::string state = rig.Put({1});
    const std::string empty = rig.Put({});
    const auto run = [&](int32_t value) {
      // The change of an empty tensor launches nothing, so it cannot pass the failure on.
      return rig.Run({Unary("check", InlineInput{IntsSpec(1), 0}), Append(empty, 0),
                      Append(state, 2, {{"plain", plain}}), Append(state, 3)},
                     {Bytes({value})});
    };
    const int waits = rig.device->waits;
    EXPECT_TRUE(Ok(run(1).status()));
    EXPECT_EQ(rig.device->waits - waits, plain ? 2 : 1);
    EXPECT_TRUE(Failed(run(-1).status(), kInvalidArgument, "step 0: check"));
    EXPECT_EQ(rig.Get(state), Ints({123}));
    EXPECT_EQ(rig.store().List(*rig.caller().session, {&state, 1})->at(0).version, 2U);
  }
}

TEST(View, LaunchesNothingAndKeepsItsBaseAlive) {
  Rig rig;
  const auto tail = [](uint32_t step, int64_t start) {
    return Unary("tail", From(step), {{"start", start}});
  };
  const auto result = rig.Run({Iota(131), tail(0, 64), tail(1, 64), Iota(1, {{"workspace", kMiB}}),
                               tail(2, 1), tail(4, 0)});
  EXPECT_EQ(InlineInts(result), Ints({129, 130}));
  std::vector<std::string> kernels;
  for (const engine::StepResult& step : result->steps) kernels.push_back(step.kernel->name);
  // One would be misaligned, and the last is delivered.
  EXPECT_EQ(kernels, std::vector<std::string>(
                         {"iota.fake", "view", "view", "iota.fake", "tail.fake", "tail.fake"}));
  EXPECT_EQ(rig.ops.started, 4);
}

TEST(View, DoesNotShowALaterChangeInPlace) {
  Rig rig;
  const std::string state = rig.Put({1});
  const engine::Step whole = Unary("tail", Handle(state));
  const auto before = rig.Run({whole, Append(state, 2), Unary("copy", From(0))});
  EXPECT_EQ(InlineInts(before), Ints({1}));
  const auto after = rig.Run({Append(state, 3), whole, Unary("copy", From(1))});
  EXPECT_EQ(InlineInts(after), Ints({123}));
  EXPECT_EQ(after->steps[1].kernel->name, "view");
  EXPECT_EQ(rig.ops.constant_inputs, 0U);
}

// The second step reads bytes that the first never wrote, and its message would quote them.
TEST(Run, OnlyTheFirstErrorIsReported) {
  Rig rig;
  const Status status =
      rig.Run({Unary("check", InlineInput{IntsSpec(1), 0}), Unary("check", From(0))}, {Bytes({-1})})
          .status();
  EXPECT_EQ(status.message(), "step 0: check: x[0] is -1");
}

TEST(Run, AKernelsOwnFailureFailsOnlyItsRequest) {
  Rig rig;
  const std::string state = rig.Put({1});
  for (const char* fail : {"plan_throws", "launch_throws", "launch_fails"}) {
    const engine::Step failing = Delivering(Iota(9, {{"fail", fail}}), Delivery::kResident);
    EXPECT_TRUE(Failed(rig.Run({failing, Append(state, 2)}).status(), kInternal)) << fail;
    EXPECT_EQ(rig.usage().store.tensors, 1);
    EXPECT_EQ(rig.usage().memory.resident_bytes, engine::BlockBytes(4));
    EXPECT_EQ(rig.Get(state), Ints({1}));
  }
  EXPECT_TRUE(Ok(rig.engine().health()));
}

TEST(Run, NothingIsCreatedOnTheDeviceInSteadyState) {
  Rig rig({.streams = 1});
  const auto run = [&] {
    const auto result =
        rig.Run({Delivering(Unary("copy", InlineInput{IntsSpec(2), 0}), Delivery::kInline),
                 Delivering(Unary("copy", From(0)), Delivery::kResident)},
                {Bytes({1, 2})});
    EXPECT_TRUE(Ok(rig.Release(ResidentHandle(result))));
    EXPECT_TRUE(Eventually([&] { return rig.usage().running_requests == 0; }));
  };
  run();
  const int creations = rig.device->creations;
  for (int i = 0; i < 20; ++i) run();
  EXPECT_EQ(rig.device->creations, creations);
}

TEST(PackedWeights, AreKeptUntilTheirTensorChangesOrGoes) {
  Rig rig;
  const std::string x = rig.Put({1, 2});
  const std::string w = rig.Put({3, 4});
  const engine::Step mul = Multiply(Handle(x), Handle(w));
  EXPECT_EQ(InlineInts(rig.Run({mul, mul})), Ints({6, 16}));
  EXPECT_EQ(InlineInts(rig.Run({Append(x, 0), mul})), Ints({60, 160}));
  EXPECT_EQ(rig.ops.packed, 1);

  EXPECT_EQ(InlineInts(rig.Run({mul, Append(w, 0), mul})), Ints({600, 1600}));
  EXPECT_EQ(rig.usage().memory.packed_bytes, 0);
  EXPECT_EQ(InlineInts(rig.Run({mul})), Ints({600, 1600}));
  EXPECT_GT(rig.usage().memory.packed_bytes, 0);

  EXPECT_TRUE(Ok(rig.Release(w)));
  EXPECT_EQ(rig.usage().memory.packed_bytes, 0);
}

TEST(PackedWeights, OfInlineInputsAreMadeOnEveryRun) {
  Rig rig;
  const InlineInput both = {IntsSpec(1), 0};
  EXPECT_EQ(InlineInts(rig.Run({Multiply(both, both)}, {Bytes({3})})), Ints({18}));
  EXPECT_EQ(InlineInts(rig.Run({Multiply(both, both)}, {Bytes({4})})), Ints({32}));
  EXPECT_EQ(rig.usage().memory.packed_bytes, 0);
}

TEST(PackedWeights, AreNotSharedBeforeTheyAreMade) {
  Rig rig;
  const std::string w = rig.Put({3});
  const engine::Step mul = Multiply(Handle(w), Handle(w));
  auto slow = rig.Start({Iota(1, {{"hold", true}}), mul});
  ASSERT_TRUE(Eventually([&] { return rig.ops.started == 1; }));
  EXPECT_EQ(InlineInts(rig.Run({mul})), Ints({18}));
  rig.ops.Open();
  EXPECT_EQ(InlineInts(slow.Get()), Ints({18}));
  EXPECT_EQ(rig.usage().memory.packed_bytes, engine::BlockBytes(4));
}

TEST(PackedWeights, GiveWayToTensors) {
  Rig rig({.limits = {.device_bytes = 4 * kMiB}});
  const std::string w = rig.Put(Ints(kMiB / 4, 1));
  EXPECT_TRUE(Ok(rig.Run({Multiply(Handle(w), Handle(w))}).status()));
  EXPECT_EQ(rig.usage().memory.packed_bytes, kMiB);
  EXPECT_TRUE(Ok(rig.Create(IntsSpec(3 * kMiB / 4)).status()));
  EXPECT_EQ(rig.usage().memory.packed_bytes, 0);
  EXPECT_LE(rig.device->peak_bytes, 4 * kMiB);
}

TEST(Benchmark, TimesEachSampleAndPacksOnce) {
  Rig rig;
  const engine::RandomInput random = {IntsSpec(100)};
  const auto result =
      rig.Benchmark({.step = Multiply(random, random), .warmups = 2, .samples = 35}).Get();
  ASSERT_TRUE(Ok(result.status()));
  EXPECT_EQ(result->kernel->name, "mul.fake");
  std::vector<double> sorted = result->samples_us;
  ASSERT_EQ(sorted.size(), 35U);
  std::ranges::sort(sorted);
  EXPECT_EQ(result->median_us, sorted[17]);
  EXPECT_EQ(rig.ops.started, 37);
  EXPECT_EQ(rig.ops.packed, 1);
}

TEST(Median, IsTheMiddleSampleOrTheMeanOfTheMiddleTwo) {
  EXPECT_EQ(engine::Median({4, 1, 9}), 4);
  EXPECT_EQ(engine::Median({4, 1, 9, 2}), 3);
}

TEST(Benchmark, RefusesWhatItCannotTime) {
  Rig rig;
  const auto status = [&](engine::BenchmarkRequest request) {
    return rig.Benchmark(std::move(request)).status();
  };
  EXPECT_TRUE(Failed(status({Iota(1, {{"seconds", 5.0}})}), kResourceExhausted, "about 115"));
  EXPECT_TRUE(Failed(status({.step = Iota(1), .samples = 10001}), kInvalidArgument, "samples"));
  EXPECT_TRUE(Failed(status({Append(rig.Put({1}), 1)}), kInvalidArgument, "changed in place"));
  EXPECT_TRUE(Failed(status({Unary("check", InlineInput{IntsSpec(1), 0}), {Bytes({-3})}}),
                     kInvalidArgument, "x[0] is -3"));
  EXPECT_TRUE(Ok(status({{"append", {{"state", engine::RandomInput{IntsSpec(4)}}}}})));
}

}  // namespace
}  // namespace kernelserve::testing
