// Loops: carried values, the ways in which they end, and what a round that ran ahead may not do.
#include "server/engine/plan/loop.h"

#include <random>

#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;

// Each round doubles x, and appends a 1 to `state` before it checks the result and a 2 after. So a
// value that has passed 2^31 fails.
class Doubling {
 public:
  explicit Doubling(Rig& rig, int64_t size = 1, int64_t limit = 0, const Attrs& attrs = {})
      : rig_(rig),
        state(rig.Put({0})),
        program(rig.Store(
            {Append(state, 1, attrs), Multiply(Named("x"), Handle(rig.Put(Ints(size, 1)))),
             Unary("check", From(1)), Append(state, 2),
             Unary("reached", From(1), {{"limit", limit}})},
            {{"next", {2}}, {"done", {4}}})) {}

  Result<std::shared_ptr<engine::Loop>> Plan(const Ints& x, engine::LoopOptions options) {
    engine::RunRequest request = CallOf(program, x);
    request.call->outputs = {{"next"}};
    if (options.carry.empty()) options.carry = {{"x", "next"}};
    return rig_.engine().PlanLoop(rig_.caller(), std::move(request), std::move(options));
  }

  Pending<uint64_t> Slice(const std::shared_ptr<engine::Loop>& loop) {
    const auto note = [this](const Result<engine::RunResult>& round) {
      values.push_back(InlineInts(round).at(0));
      replays += round->replayed ? 1 : 0;
      if (on_round) on_round();
    };
    return Pending<uint64_t>(
        [&](auto done) { return rig_.engine().Advance(loop, note, std::move(done)); });
  }

  Status Run(const Result<std::shared_ptr<engine::Loop>>& loop) {
    KS_RETURN_IF_ERROR(loop.status());
    for (; (*loop)->may_advance(); ++slices) KS_RETURN_IF_ERROR(Slice(*loop).status());
    return {};
  }

  uint64_t version() {
    return rig_.store().List(*rig_.caller().session, {&state, 1})->at(0).version;
  }

 private:
  Rig& rig_;

 public:
  const std::string state;
  const std::string program;
  std::function<void()> on_round;
  Ints values;
  int replays = 0;
  int slices = 0;
};

TEST(Loop, FeedsOutputsToInputsWithTheNextRoundAlreadyEnqueued) {
  for (const bool has_graphs : {true, false}) {
    Rig rig;
    rig.device->has_graphs = has_graphs;
    Doubling doubling(rig);
    Ints launches;
    doubling.on_round = [&] { launches.push_back(rig.device->launches); };
    EXPECT_TRUE(Ok(doubling.Run(doubling.Plan({3}, {4}))));
    EXPECT_EQ(doubling.values, Ints({6, 12, 24, 48}));
    EXPECT_EQ(rig.Get(doubling.state), Ints({12121212}));
    EXPECT_EQ(doubling.version(), 8U);
    EXPECT_EQ(doubling.replays, has_graphs ? 3 : 0);
    EXPECT_EQ(launches[2], launches[3]);  // The last round was enqueued before the third was read.
    EXPECT_EQ(rig.usage().memory.resident_bytes, 2 * engine::BlockBytes(4));
    EXPECT_EQ(rig.usage().memory.host_bytes, 0);
  }
}

TEST(Loop, NothingChangesAfterTheRoundThatSetsItsStopFlag) {
  // Of these, only the first can run ahead.
  for (const auto& [x, plain] : {std::pair(Ints{1}, false), {{1, 2}, false}, {{1}, true}}) {
    Rig rig;
    Doubling doubling(rig, std::ssize(x), 8, {{"plain", plain}});
    EXPECT_TRUE(Ok(doubling.Run(doubling.Plan(x, {.rounds = 100, .stop = "done"}))));
    EXPECT_EQ(doubling.values, Ints({2, 4, 8}));
    EXPECT_EQ(rig.Get(doubling.state), Ints({121212}));
    EXPECT_EQ(doubling.version(), 6U);
    const int rounds_launched = x.size() == 1 && !plain ? 4 : 3;
    EXPECT_EQ(rig.ops.started, 5 * rounds_launched);
  }
}

TEST(Loop, NothingChangesAfterTheStepThatFails) {
  Rig rig;
  Doubling doubling(rig);
  EXPECT_TRUE(Failed(doubling.Run(doubling.Plan({1 << 28}, {100})), kInvalidArgument,
                     "round 2: step 2: check: x[0] is -2147483648"));
  EXPECT_EQ(doubling.values, Ints({1 << 29, 1 << 30}));
  EXPECT_EQ(rig.ops.started, 5 * 4);
  EXPECT_EQ(rig.Get(doubling.state), Ints({12121}));
  EXPECT_EQ(doubling.version(), 5U);
  // The graph is as good as before.
  EXPECT_TRUE(Ok(doubling.Run(doubling.Plan({1}, {2}))));
  EXPECT_EQ(rig.Get(doubling.state), Ints({121211212}));
}

// Each step checks x, changes a tensor, or changes an empty one. x turns negative at a random step.
TEST(Loop, AnyOrderOfChecksAndChangesEndsAsIfTheHostLookedAfterEachStep) {
  Rig rig;
  const std::string one = rig.Put({1});
  const std::string empty = rig.Put({});
  for (uint32_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const std::string state = rig.Put({0});
    std::vector steps = {Unary("copy", Named("x"))};
    uint32_t latest = 0;
    while (steps.size() < 8) {
      const uint32_t kind = random() % 4;
      if (kind == 0) steps.push_back(Unary("check", From(latest)));
      if (kind == 1) steps.push_back(Multiply(From(latest), Handle(one)));
      if (kind > 1) steps.push_back(Append(kind == 2 ? state : empty, std::ssize(steps)));
      if (kind == 1) latest = steps.size() - 1;
    }
    const int32_t first = 1 << (24 + (random() % 7));
    uint32_t x = first;
    uint32_t expected = 0;
    bool failed = false;
    for (size_t i = 0; i < 5 * steps.size() && !failed; ++i) {
      const engine::Step& step = steps[i % steps.size()];
      failed = step.op == "check" && static_cast<int32_t>(x) < 0;
      if (step.op == "mul") x *= 2;
      if (step.op == "append" &&
          std::get<engine::ResidentInput>(step.inputs[0].second).handle == state) {
        expected = (10 * expected) + (i % steps.size());
      }
    }
    const auto loop = *rig.engine().PlanLoop(
        rig.caller(), CallOf(rig.Store(steps, {{"y", {latest}}}), {first}), {5, {{"x", "y"}}});
    const auto advance = [&](auto done) {
      return rig.engine().Advance(loop, [](const auto& /*round*/) {}, std::move(done));
    };
    Status status;
    while (status.ok() && loop->may_advance()) status = Pending<uint64_t>(advance).status();
    EXPECT_EQ(!status.ok(), failed) << seed;
    EXPECT_EQ(rig.Get(state), Ints({static_cast<int32_t>(expected)})) << seed;
  }
}

TEST(Loop, EveryRoundThatTookEffectIsDeliveredAfterAStop) {
  Rig rig;
  Doubling doubling(rig);
  const auto loop = doubling.Plan({0}, {1000});
  doubling.on_round = [&] {
    if (doubling.values.size() == 3) (*loop)->Stop();
  };
  EXPECT_TRUE(Ok(doubling.Run(loop)));
  EXPECT_EQ(doubling.values.size(), 4U);
  EXPECT_EQ(rig.Get(doubling.state), Ints({12121212}));
}

TEST(Loop, WaitsForItsReaderWithoutHoldingTheDevice) {
  Rig rig({.streams = 1});
  Doubling doubling(rig);
  const auto loop = doubling.Plan({1}, {4});
  (*loop)->AllowRoundsBelow(2);
  EXPECT_TRUE(Ok(doubling.Run(loop)));
  // Another call takes the stream, the tensor, and the scratch in which the carried value lay.
  EXPECT_TRUE(Ok(doubling.Run(doubling.Plan({100}, {1}))));
  (*loop)->AllowRoundsBelow(10);
  EXPECT_TRUE(Ok(doubling.Run(loop)));
  EXPECT_EQ(doubling.values, Ints({2, 4, 200, 8, 16}));
}

TEST(Loop, EndsWhenItsProgramDoes) {
  Rig rig;
  Doubling doubling(rig);
  const auto loop = doubling.Plan({0}, {UINT64_MAX});
  (*loop)->AllowRoundsBelow(2);
  EXPECT_TRUE(Ok(doubling.Run(loop)));
  EXPECT_TRUE(Ok(rig.Release(doubling.state)));
  (*loop)->AllowRoundsBelow(4);
  EXPECT_TRUE(Failed(doubling.Run(loop), kFailedPrecondition, "was released"));
  EXPECT_EQ(doubling.values.size(), 2U);
}

TEST(Loop, LetsOthersRunBetweenRounds) {
  Rig rig({.streams = 1});
  Doubling doubling(rig);
  std::optional<Pending<engine::RunResult>> other;
  doubling.on_round = [&] {
    if (doubling.values.size() == 2) other = rig.Start({Append(doubling.state, 9)});
  };
  EXPECT_TRUE(Ok(doubling.Run(doubling.Plan({1}, {4}))));
  EXPECT_EQ(rig.Get(doubling.state), Ints({121212912}));
  EXPECT_EQ(doubling.values, Ints({2, 4, 8, 16}));
}

TEST(Loop, OutlastsTheWatchdogAndEndsWithTheEngine) {
  Rig rig({.limits = {.watchdog_seconds = 2}});
  Doubling doubling(rig);
  doubling.on_round = [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    if (doubling.values.size() == 250) {
      EXPECT_TRUE(Ok(rig.engine().health()));
      rig.engine().StopAdmitting();
    }
  };
  EXPECT_TRUE(
      Failed(doubling.Run(doubling.Plan({0}, {UINT64_MAX})), kUnavailable, "shutting down"));
  EXPECT_LE(doubling.values.size(), 251U);
}

TEST(Loop, RefusesWhatCannotBeRepeated) {
  Rig rig;
  Doubling doubling(rig);
  const std::vector<std::pair<engine::LoopOptions, std::string>> cases = {
      {{0}, "rounds is 0"},
      {{1, {{"y", "next"}}}, "no input 'y'"},
      {{1, {{"x", "last"}}}, "no output 'last'"},
      {{1, {{"x", "done"}}}, "output 'done' is bool[1], so it cannot feed input 'x'"},
      {{1, {}, "next"}, "needs at least one bool"},
  };
  for (const auto& [options, message] : cases) {
    EXPECT_TRUE(Failed(doubling.Plan({1}, options).status(), kInvalidArgument, message));
  }
  engine::RunRequest kept = CallOf(doubling.program, {1});
  kept.call->outputs = {{"next", engine::Delivery::kResident}};
  EXPECT_TRUE(Failed(rig.engine().PlanLoop(rig.caller(), kept, {1}).status(), kInvalidArgument,
                     "must be inline"));
}

}  // namespace
}  // namespace kernelserve::testing
