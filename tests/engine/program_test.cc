// Stored programs: their calls, plans, graphs and lifetimes.
#include "server/engine/preload.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;
using engine::Delivery;
using engine::InlineInput;

// out = 2 * x * x, or an error for a negative x.
std::string StoreSquare(Rig& rig) {
  return rig.Store({Unary("check", Named("x")), Multiply(From(0), Named("x"))});
}

engine::RunRequest Binding(const std::string& program,
                           std::vector<std::pair<std::string, engine::Input>> inputs) {
  return {.call = engine::ProgramCall{program, std::move(inputs)}};
}

// Calls it twice, of which the second must be a replay, and returns that one's output, if any.
Ints Replay(Rig& rig, const engine::RunRequest& request) {
  EXPECT_TRUE(Ok(rig.Call(request).status()));
  const Result<engine::RunResult> result = rig.Call(request);
  EXPECT_TRUE(result.ok() && result->replayed) << result.status();
  return result->outputs.empty() ? Ints() : InlineInts(result);
}

TEST(Program, IsPlannedOnceForEachShapeAndReplayedFromItsSecondCall) {
  Rig rig;
  const std::string square = StoreSquare(rig);
  for (const int32_t i : {1, 2, 3}) {
    const auto one = rig.Call(CallOf(square, {i}));
    EXPECT_EQ(InlineInts(one), Ints({2 * i * i}));
    EXPECT_EQ(one->replayed, i > 1);
    EXPECT_TRUE(one->steps.empty());
    EXPECT_EQ(InlineInts(rig.Call(CallOf(square, {i, 5}))), Ints({2 * i * i, 50}));
  }
  EXPECT_EQ(rig.usage().plans.made, 2);
  EXPECT_EQ(rig.usage().memory.graphs.captures, 2);
  const int creations = rig.device->creations;
  const int waits = rig.device->waits;
  EXPECT_EQ(InlineInts(rig.Call(CallOf(square, {4}))), Ints({32}));
  EXPECT_EQ(rig.device->creations, creations);
  EXPECT_EQ(rig.device->waits, waits + 1);
}

TEST(Program, RunsByPlainLaunchesWhereItCannotBeCaptured) {
  for (const bool has_graphs : {false, true}) {
    Rig rig;
    rig.device->has_graphs = has_graphs;
    rig.device->fails_captures = true;
    const std::string square = StoreSquare(rig);
    for (int32_t i = 0; i < 8; ++i) {
      const auto result = rig.Call(CallOf(square, {i}));
      EXPECT_EQ(InlineInts(result), Ints({2 * i * i}));
      EXPECT_FALSE(result->replayed);
    }
    EXPECT_EQ(rig.usage().memory.graphs.failed_captures, has_graphs ? 3 : 0);
    EXPECT_EQ(rig.usage().memory.device_bytes, 0);
  }
}

TEST(Program, NamesItsKernelsAndProfilesItsSteps) {
  Rig rig;
  engine::Step first = Unary("copy", Named("x"));
  first.label = "first";
  engine::RunRequest request =
      CallOf(rig.Store({first, Unary("tail", From(0)), Unary("copy", From(1))}), {1});
  EXPECT_TRUE(Ok(rig.Call(request).status()));
  request.call->list_steps = true;
  const auto listed = rig.Call(request);
  EXPECT_TRUE(listed->replayed);
  EXPECT_EQ(listed->steps.at(0).label, "first");
  EXPECT_EQ(listed->steps.at(1).kernel->name, "view");
  EXPECT_EQ(listed->steps.at(2).kernel->name, "copy.fake");
  request.profile = true;
  const auto profiled = rig.Call(request);
  EXPECT_FALSE(profiled->replayed);
  EXPECT_EQ(profiled->steps.at(2).launches.at(0).name, "copy.fake");
  EXPECT_DOUBLE_EQ(profiled->timing.kernel_us,
                   profiled->steps[0].kernel_us + profiled->steps[2].kernel_us);
}

TEST(Program, OwnsItsConstantsAndDeliversWhatIsAskedFor) {
  Rig rig;
  const InlineInput weight = {IntsSpec(2), 0};
  const auto info = rig.CreateProgram({{Multiply(Named("x"), weight), Unary("copy", From(0))},
                                       {{"product", {0}}, {"negated", {1, "negated"}}},
                                       {Bytes({1, 10})}});
  EXPECT_EQ(info->outputs, std::vector<std::string>({"product", "negated"}));
  engine::RunRequest request = CallOf(info->handle, {3, 4});
  request.call->outputs = {{"negated", Delivery::kResident}, {"product", Delivery::kAuto}};
  const auto first = rig.Call(request);
  const auto second = rig.Call(request);
  EXPECT_TRUE(second->replayed);
  EXPECT_EQ(InlineInts(second, 1), Ints({6, 80}));
  for (const auto& result : {first, second}) {
    EXPECT_EQ(rig.Get(ResidentHandle(result)), Ints({-6, -80}));
    EXPECT_TRUE(Ok(rig.Release(ResidentHandle(result))));
  }
  EXPECT_EQ(rig.ops.packed, 1);
  EXPECT_TRUE(Ok(rig.store().ReleasePrograms(*rig.caller().session, {&info->handle, 1})));
  EXPECT_EQ(rig.usage().memory.device_bytes, 0);
  EXPECT_EQ(rig.usage().plans.plans, 0);
  const Status gone = rig.Call(request).status();
  EXPECT_TRUE(Failed(gone, kNotFound, "it was released"));
  EXPECT_EQ(ErrorReasonName(gone.reason()), "PROGRAM_LOST");
}

TEST(Program, AReplayUsesTheTensorsOfItsOwnCall) {
  Rig rig;
  const std::string program = rig.Store(
      {{"append", {{"state", Named("s")}, {"digits", Named("x")}}}, Unary("copy", Named("s"))});
  for (const int64_t size : {int64_t{1}, kMiB + 1}) {  // One is copied to scratch, and one is not.
    const std::array states = {rig.Put(Ints(size, 1)), rig.Put(Ints(size, 2))};
    const std::array digits = {rig.Put(Ints(size, 3)), rig.Put(Ints(size, 4))};
    for (const auto& [s, x] : {std::pair(0, 0), {1, 0}, {0, 0}, {1, 0}, {0, 1}, {1, 0}}) {
      EXPECT_TRUE(
          Ok(rig.Call(Binding(program, {{"s", Handle(states[s])}, {"x", Handle(digits[x])}}))
                 .status()));
    }
    EXPECT_TRUE(rig.Get(states[0]) == Ints(size, 1334));
    EXPECT_TRUE(rig.Get(states[1]) == Ints(size, 2333));
  }
  EXPECT_EQ(rig.usage().memory.graphs.captures, 4);
}

TEST(Program, ABadValueInAReplayFailsThatCallAloneAndChangesNothingAfterIt) {
  Rig rig;
  const std::string state = rig.Put({0});
  engine::Step check = Unary("check", Named("x"));
  check.label = "bounds";
  const std::string program =
      rig.Store({Append(state, 1), check, Append(state, 2), Append(state, 3)});
  Replay(rig, CallOf(program, {0}));
  EXPECT_EQ(rig.Call(CallOf(program, {-7})).status().message(),
            "step 1 'bounds': check: x[0] is -7");
  EXPECT_EQ(rig.Get(state), Ints({1231231}));
  EXPECT_EQ(rig.store().List(*rig.caller().session, {&state, 1})->at(0).version, 7U);
  EXPECT_TRUE(rig.Call(CallOf(program, {0}))->replayed);
  EXPECT_EQ(rig.Get(state), Ints({1231231123}));
}

TEST(Program, PacksAgainAfterItsWeightsChangeAndEndsWhenTheyGo) {
  Rig rig;
  const std::string w = rig.Put({1});
  const engine::RunRequest call =
      CallOf(rig.Store({Unary("copy", Named("x")), Multiply(From(0), Handle(w))}), {3});
  EXPECT_EQ(Replay(rig, call), Ints({6}));
  EXPECT_EQ(rig.ops.constant_inputs, 0b10U);
  EXPECT_TRUE(Ok(rig.Run({Append(w, 0)}).status()));
  EXPECT_EQ(InlineInts(rig.Call(call)), Ints({60}));
  EXPECT_EQ(Replay(rig, call), Ints({60}));
  EXPECT_EQ(rig.ops.packed, 2);

  EXPECT_TRUE(Ok(rig.Release(w)));
  EXPECT_EQ(rig.usage().memory.device_bytes, 0);
  EXPECT_TRUE(Failed(rig.Call(call).status(), kFailedPrecondition, w + "', which its steps name"));
}

TEST(Program, AnUploadCountsAsConstantOnlyInAGraph) {
  Rig rig;
  const engine::RunRequest call = CallOf(rig.Store({Iota(1), Unary("copy", Named("x"))}), {3});
  EXPECT_FALSE(rig.Call(call)->replayed);
  EXPECT_EQ(rig.ops.constant_inputs, 0U);
  EXPECT_TRUE(rig.Call(call)->replayed);
  EXPECT_EQ(rig.ops.constant_inputs, 1U);
}

TEST(Program, CallsRunBesideEachOtherUnlessTheyShareAChangedTensor) {
  Rig rig;
  const std::string state = rig.Put({0});
  const std::string reads =
      rig.Store({Unary("copy", Named("x"), {{"hold", true}}), Multiply(From(0), Handle(state))});
  const std::string changes = rig.Store({Unary("copy", Named("x")), Append(state, 1)});
  auto first = rig.Start(CallOf(reads, {1}), rig.caller());
  auto second = rig.Start(CallOf(reads, {2}), rig.caller());
  ASSERT_TRUE(Eventually([&] { return rig.ops.started == 2; }));
  auto change = rig.Start(CallOf(changes, {0}), rig.caller());
  auto third = rig.Start(CallOf(reads, {3}), rig.caller());
  auto plain_change = rig.Start({Append(state, 2)});
  auto fourth = rig.Start(CallOf(reads, {4}), rig.caller());
  auto fifth = rig.Start(CallOf(reads, {5}), rig.caller());
  EXPECT_EQ(rig.usage().queued_requests, 5);
  rig.ops.Open();
  EXPECT_EQ(InlineInts(first.Get()), Ints({0}));
  EXPECT_EQ(InlineInts(second.Get()), Ints({0}));
  EXPECT_EQ(InlineInts(third.Get()), Ints({6}));
  EXPECT_EQ(InlineInts(fourth.Get()), Ints({96}));
  EXPECT_EQ(InlineInts(fifth.Get()), Ints({120}));
}

TEST(Program, ConcurrentReplaysKeepTheirOwnValues) {
  Rig rig;
  const std::string square = StoreSquare(rig);
  std::vector<Pending<engine::RunResult>> calls;
  for (int32_t i = 0; i < 300; ++i) calls.push_back(rig.Start(CallOf(square, {i}), rig.caller()));
  for (int32_t i = 0; i < 300; ++i) EXPECT_EQ(InlineInts(calls[i].Get()), Ints({2 * i * i}));
  EXPECT_LE(rig.usage().memory.graphs.graphs, rig.engine().streams());
}

TEST(Program, MemoryStaysFlatOverTenThousandShapes) {
  Rig rig({.streams = 1});
  const std::string square = StoreSquare(rig);
  const auto held = [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      // The same few bytes, under ever new shapes.
      engine::RunRequest request = CallOf(square, {});
      std::get<InlineInput>(request.call->inputs[0].second).spec.shape = {0, i};
      Replay(rig, request);
    }
    const engine::Usage usage = rig.usage();
    return std::tuple(usage.plans.plans, usage.memory.graphs.graphs, usage.memory.device_bytes,
                      usage.memory.pinned_pool_bytes, rig.device->allocated_bytes.load());
  };
  const auto early = held(0, 500);
  EXPECT_EQ(std::get<0>(early), rig.engine().limits().program_plans);
  EXPECT_EQ(held(500, 10'000), early);
}

TEST(Program, GraphsAreLimitedByTheirSteps) {
  Rig rig({.limits = {.cached_graph_steps = 5}});
  const std::string program = rig.Store({Unary("copy", Named("x")), Unary("copy", From(0))});
  for (int size = 1; size < 5; ++size) Replay(rig, CallOf(program, Ints(size)));
  EXPECT_EQ(rig.usage().memory.graphs.captures, 4);
  EXPECT_EQ(rig.usage().memory.graphs.graphs, 2);
}

TEST(Program, GraphsGiveWayToTensorsAndGoWhenIdle) {
  for (const bool by_quota : {false, true}) {
    Rig rig({.limits = {.device_bytes = (by_quota ? 32 : 16) * kMiB, .session_bytes = 16 * kMiB}});
    const engine::RunRequest call = CallOf(StoreSquare(rig), Ints(kMiB / 16));
    Replay(rig, call);
    EXPECT_GE(rig.usage().memory.graphs.bytes, kMiB / 2);
    if (!by_quota) rig.session = rig.store().OpenSession(0)->name;
    EXPECT_TRUE(Ok(rig.Create(IntsSpec(4 * kMiB)).status()));
    EXPECT_EQ(rig.usage().memory.graphs.bytes, 0);
  }
  Rig rig({.limits = {.graph_idle_seconds = 0}});
  Replay(rig, CallOf(StoreSquare(rig), {1}));
  EXPECT_TRUE(Eventually([&] { return rig.usage().memory.device_bytes == 0; }));
}

TEST(Program, TakesAHundredThousandStepsAsRunDoes) {
  Rig rig;
  std::vector steps = {Unary("copy", Named("x"))};
  // Views keep the test quick, and every hundredth step launches.
  while (steps.size() <= 100'000) {
    steps.push_back(Unary(steps.size() % 100 == 0 ? "copy" : "tail", From(steps.size() - 1)));
  }
  EXPECT_EQ(Replay(rig, CallOf(rig.Store(steps), {7})), Ints({7}));
  steps[0] = Iota(2);
  EXPECT_EQ(InlineInts(rig.Run(steps)), Ints({0, 1}));
}

TEST(Program, AMistakeInItsStepsIsNamedWhenItIsStored) {
  Rig rig;
  const engine::Step copy = Unary("copy", Named("x"));
  const std::vector<std::pair<engine::ProgramRequest, std::string>> cases = {
      {{}, "0 steps"},
      {{{copy, {"nope"}}}, "step 1: unknown operator"},
      {{{{"copy", {{"y", Named("x")}}}}}, "unknown input 'y'"},
      {{{Unary("copy", From(0))}}, "not an earlier step"},
      {{{copy, Unary("copy", From(0, "lse"))}}, "step 0 has no such output"},
      {{{Unary("copy", Named(""))}}, "program_input is empty"},
      {{{Unary("copy", engine::SharedTensor{IntsSpec(1), "r"})}}, "cannot keep shared memory"},
      {{{Delivering(copy, Delivery::kInline)}}, "lists no outputs"},
      {{{{"append", {{"state", InlineInput{IntsSpec(1), 0}}}}}, {}, {Bytes({1})}},
       "must be a resident tensor"},
      {{{copy}, {{"a", {1}}}}, "output 'a': it names step 1"},
      {{{copy}, {{"a", {0}}, {"a", {0, "negated"}}}}, "another output has this name"},
      {{{copy}, {{"a", {0}}, {"b", {0}}}}, "the same output of step 0"},
  };
  for (const auto& [request, message] : cases) {
    EXPECT_TRUE(Failed(rig.CreateProgram(request).status(), kInvalidArgument, message));
  }
  EXPECT_EQ(rig.usage().store.programs, 0);
  EXPECT_EQ(rig.usage().memory.resident_bytes, 0);
}

TEST(Program, AMistakeInACallIsNamedAndNothingRuns) {
  Rig rig;
  const engine::Input fixed = Handle(rig.Put({1}));
  const engine::Input a = Handle(rig.Put({1}));
  const engine::Input b = Handle(rig.Put({1}));
  const std::string program = rig.Store(
      {{"append", {{"state", Named("s")}, {"digits", Named("x")}}}, Unary("copy", fixed)});
  engine::RunRequest unknown_output = Binding(program, {{"s", a}, {"x", b}});
  unknown_output.call->outputs = {{"y"}};
  engine::RunRequest inline_state = CallOf(program, {1});
  inline_state.call->inputs.emplace_back("s", InlineInput{IntsSpec(1), 0});
  const std::vector<std::pair<engine::RunRequest, std::string>> cases = {
      {Binding(program, {{"s", a}}), "input 'x' is missing"},
      {Binding(program, {{"y", a}}), "no input 'y'; its inputs are: 's', 'x'"},
      {Binding(program, {{"s", a}, {"x", From(0)}}), "only a step can have a from_step"},
      {Binding(program, {{"s", a}, {"x", a}}), "cannot also have it"},
      {Binding(program, {{"s", fixed}, {"x", a}}), "cannot also have it"},
      {Binding(program, {{"s", a}, {"x", Handle(rig.Put({1, 2}))}}), "step 0: append: the shapes"},
      {unknown_output, "no output 'y'; its outputs are: 'out'"},
      {inline_state, "input 's' is changed in place"},
  };
  for (const auto& [request, message] : cases) {
    EXPECT_TRUE(Failed(rig.Call(request).status(), kInvalidArgument, message));
  }
  EXPECT_EQ(rig.ops.started, 0);
}

TEST(Program, BelongsToItsSessionAndItsQuota) {
  Rig rig({.limits = {.host_bytes = kMiB, .session_programs = 2}});
  const std::string in_default = StoreSquare(rig);
  const std::string session = rig.session = rig.store().OpenSession(0)->name;
  EXPECT_TRUE(Failed(rig.Call(CallOf(in_default, {1})).status(), kNotFound, "another session"));
  EXPECT_TRUE(Failed(rig.CreateProgram({std::vector(800, Iota(1))}).status(), kResourceExhausted,
                     "the session already uses"));
  StoreSquare(rig);
  Replay(rig, CallOf(StoreSquare(rig), {1}));
  EXPECT_TRUE(Failed(rig.CreateProgram({{Iota(1)}}).status(), kResourceExhausted, "2 programs"));
  EXPECT_EQ(rig.store().ListPrograms(*rig.caller().session, {})->size(), 2U);
  EXPECT_TRUE(Ok(rig.store().CloseSession(session)));
  EXPECT_EQ(rig.usage().memory.device_bytes, 0);

  rig.session.clear();
  rig.Advance(1801);
  EXPECT_TRUE(Failed(rig.Call(CallOf(in_default, {1})).status(), kNotFound, "expired"));
  EXPECT_EQ(rig.usage().store.programs, 0);
}

TEST(Model, IsCalledByNameFromAnySessionAndNeverReleased) {
  Rig rig;
  const std::string name = "scale";
  const engine::ProgramRequest request = {
      {Unary("copy", Named("x")), Multiply(From(0), InlineInput{IntsSpec(1), 0})},
      {},
      {Bytes({5})}};
  EXPECT_EQ(engine::PreloadModel(rig.engine(), name, request)->handle, name);
  EXPECT_TRUE(Failed(engine::PreloadModel(rig.engine(), name, request).status(), kInvalidArgument));
  EXPECT_EQ(rig.usage().memory.resident_bytes, engine::BlockBytes(4));
  rig.session = rig.store().OpenSession(0)->name;
  EXPECT_EQ(Replay(rig, CallOf(name, {2})), Ints({20}));
  engine::Session& session = *rig.caller().session;
  EXPECT_EQ(rig.engine().InferOutputs(session, name, {{"x", IntsSpec(1)}})->at(0), IntsSpec(1));
  EXPECT_TRUE(Failed(rig.store().ReleasePrograms(session, {&name, 1}), kFailedPrecondition));
  EXPECT_TRUE(Failed(rig.store().FindProgram(session, "s").status(), kNotFound, "no model 's'"));
  EXPECT_EQ(rig.store().ListModels().at(0).inputs.at(0).name, "x");
}

}  // namespace
}  // namespace kernelserve::testing
