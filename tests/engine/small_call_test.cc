// What makes a small request cheap: known steps, direct outputs and a helping caller.
#include <thread>

#include "server/engine/plan/step_cache.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

TEST(StepCache, SharesOnlyEqualStepsAndStaysWithinItsCapacity) {
  Rig rig;
  const OpDef& copy = **rig.ops.registry().FindOp("copy");
  engine::StepCache cache(6);
  const auto check = [&](const engine::Step& step, int64_t size,
                         const std::vector<std::string>& outputs = {}) {
    const TensorSpec spec = IntsSpec(size);
    return *cache.Check(copy, step, std::array{&spec}, outputs);
  };
  const engine::Step plain = Unary("copy", Handle("a"));
  engine::Step named = plain;
  named.kernel = "fake";
  const auto first = check(plain, 3);
  EXPECT_EQ(check(Unary("copy", Handle("b")), 3), first);
  EXPECT_EQ(check(plain, 4)->problem().output(0), IntsSpec(4));
  EXPECT_TRUE(check(plain, 3, {"negated"})->problem().has_output(1));
  EXPECT_EQ(check(named, 3)->wanted_kernel(), "fake");
  for (const double seconds : {1, 2}) {
    const auto known = check(Unary("copy", Handle("a"), {{"seconds", seconds}}), 3);
    EXPECT_EQ(known->problem().GetFloat("seconds"), seconds);
  }
  EXPECT_EQ(check(plain, 3), first);
  check(plain, 5);
  EXPECT_NE(check(plain, 3), first);
}

TEST(StepCache, PlansAgainOnlyWhenMemoryIsShort) {
  Rig rig;
  const Registry& registry = rig.ops.registry();
  const auto select = [&](const engine::CachedStep& step, int64_t limit) {
    return *step.Select(registry, rig.device->info(), limit);
  };
  const OpDef& iota = **registry.FindOp("iota");
  const engine::CachedStep fixed(*MakeProblem(iota, {}, {{"workspace", int64_t{100}}}), "");
  EXPECT_EQ(select(fixed, 100), select(fixed, 1000));
  const engine::CachedStep sliced(*MakeProblem(iota, {}, {{"workspace", int64_t{-1}}}), "");
  for (const int64_t limit : {1000, 100}) {
    EXPECT_EQ(select(sliced, limit)->plan.workspace_bytes, limit);
  }
}

TEST(SmallOutput, IsCopiedOnlyIfALaterStepReadsIt) {
  Rig rig;
  const auto direct = rig.Run({Iota(3)});
  EXPECT_EQ(InlineInts(direct), Ints({0, 1, 2}));
  EXPECT_EQ(direct->timing.download_us, 0);
  const engine::Step returned = Delivering(Iota(3), engine::Delivery::kInline);
  const auto read_again = rig.Run({returned, Unary("copy", From(0))});
  EXPECT_GT(read_again->timing.download_us, 0);
  EXPECT_GT(rig.Run({Iota(1 << 16)})->timing.download_us, 0);
}

TEST(RunInline, RunsABriefRequestOnTheCallersThreadAndLeavesALongOne) {
  Rig rig;
  engine::Caller caller = rig.caller();
  caller.runs_inline = true;
  const auto runs_here = [&](double seconds) {
    const auto thread = std::make_shared<std::promise<std::thread::id>>();
    std::future<std::thread::id> answered = thread->get_future();
    const auto done = [thread](const Result<engine::RunResult>& result) {
      EXPECT_EQ(InlineInts(result), Ints({0, 1}));
      thread->set_value(std::this_thread::get_id());
    };
    EXPECT_TRUE(Ok(rig.engine().Run(caller, {{Iota(2, {{"seconds", seconds}})}}, done)));
    rig.engine().RunInline();
    return answered.get() == std::this_thread::get_id();
  };
  // A stream worker's thread that has only just started looks at the queue too.
  EXPECT_TRUE(Eventually([&] { return runs_here(0); }));
  EXPECT_FALSE(runs_here(1));
}

}  // namespace
}  // namespace kernelserve::testing
