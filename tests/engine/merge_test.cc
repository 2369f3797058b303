// Calls of a program with a batch axis, which run as one.
#include <fcntl.h>
#include <sys/mman.h>

#include <array>
#include <thread>

#include "kernels/backends/cpu/cpu_device.h"
#include "server/engine/preload.h"
#include "server/engine/store/random_name.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;
using engine::Delivery;
using Answer = Pending<engine::RunResult>;

// Serves the model "m": out = factor * x, or an error for a negative x. Its runs wait for Allow.
class Merging {
 public:
  explicit Merging(engine::EngineOptions options = {}, const Attrs& check_attrs = {})
      : rig(std::move(options)) {
    AddScale();
    const engine::Step scale = {"scale", {{"x", Named("x")}, {"factor", Named("factor")}}};
    const engine::ProgramRequest model = {.steps = {scale, Unary("check", From(0), check_attrs)},
                                          .batch_axis = 0,
                                          .unbatched_inputs = {"factor"}};
    EXPECT_TRUE(Ok(engine::PreloadModel(rig.engine(), "m", model).status()));
  }
  Merging(const Merging&) = delete;
  Merging& operator=(const Merging&) = delete;
  ~Merging() { Allow(); }

  static engine::RunRequest Request(const Ints& x, int32_t factor = 2) {
    engine::RunRequest request = CallOf("m", x);
    request.call->inputs.emplace_back("factor", engine::InlineInput{IntsSpec(1), 1});
    request.payloads.push_back(Bytes({factor}));
    return request;
  }
  Answer Start(engine::RunRequest request) { return rig.Start(std::move(request), rig.caller()); }
  Answer Start(const Ints& x) { return Start(Request(x)); }

  // Has a first call hold the device, so that later ones gather.
  void Occupy() {
    const int before = runs;
    Start({0});
    AwaitRuns(before + 1);
  }
  void AwaitRuns(int count) {
    EXPECT_TRUE(Eventually([&] { return runs == count; }));
  }
  // Lets this many runs, counted from the first, go on.
  void Allow(int count = INT32_MAX) {
    allowed_ = count;
    allowed_.notify_all();
  }

  std::atomic<int> runs = 0;

 private:
  void AddScale() {
    const auto like_x = [](const Problem& problem) { return Inferred{{problem.input(0)}}; };
    const auto plan = [this](const Problem& problem, const DeviceInfo&, const PlanOptions&) {
      const auto scale = [this, size = problem.input(0).elements()](const LaunchArgs& args) {
        for (int run = runs++, seen = allowed_; seen <= run; seen = allowed_) allowed_.wait(seen);
        const auto* const x = static_cast<const int32_t*>(args.inputs[0]);
        const int32_t factor = *static_cast<const int32_t*>(args.inputs[1]);
        for (int64_t i = 0; i < size; ++i)
          static_cast<int32_t*>(args.outputs[0])[i] = x[i] * factor;
      };
      return Plan{.launch = OnCpuStream(scale)};
    };
    const std::vector<InputDef> inputs = {{"x", {DType::kI32}}, {"factor", {DType::kI32}}};
    Registry& registry = rig.ops.registry();
    OpDef op = {"scale", "Scales.", inputs, {{"out"}}, {}, like_x};
    op.rows = RowRule{{"x"}};
    EXPECT_TRUE(Ok(registry.AddOp(std::move(op))));
    EXPECT_TRUE(Ok(registry.AddKernel({.op = "scale", .name = "scale.fake", .plan = plan})));
  }

  std::atomic<int> allowed_ = 0;

 public:
  Rig rig;  // Last, since its kernels use the others.
};

// Returns its timing.
engine::Timing ExpectMerged(Answer& answer, const Ints& values, int64_t calls) {
  const Result<engine::RunResult> result = answer.Get();
  EXPECT_EQ(InlineInts(result), values);
  EXPECT_EQ(result->timing.batch_calls, calls);
  return result->timing;
}

TEST(Merge, CallsGatherBehindARunThoughStreamsAreFreeAndEachGetsItsOwnRows) {
  Merging m;
  m.Occupy();
  std::vector<Answer> answers;
  for (const Ints& x : {Ints{1, 2, 3}, Ints{4}, Ints{5, 6, 7, 8, 9}}) {
    m.rig.identity = StrCat("client ", x[0]);
    engine::RunRequest request = Merging::Request(x);
    request.call->list_steps = x[0] == 4;
    answers.push_back(m.Start(std::move(request)));
  }
  EXPECT_TRUE(Ok(m.rig.Run({Iota(1)}).status()));
  EXPECT_EQ(m.rig.usage().queued_requests, 3);
  m.Allow();
  const engine::Timing first = ExpectMerged(answers[0], {2, 4, 6}, 3);
  const engine::Timing last = ExpectMerged(answers[2], {10, 12, 14, 16, 18}, 3);
  EXPECT_EQ(answers[1].Get()->steps.at(0).kernel->name, "scale.fake");
  EXPECT_EQ(m.runs, 2);
  EXPECT_EQ(first.batch_rows, 9);
  EXPECT_EQ(first.kernel_us, last.kernel_us);
  EXPECT_GT(first.queue_us, last.queue_us);
  EXPECT_LE(last.queue_us + last.upload_us + last.kernel_us + last.download_us, last.total_us);
  EXPECT_TRUE(Eventually([&] { return m.rig.usage().memory.host_bytes == 0; }));
}

TEST(Merge, ALoneCallRunsAtOnceAndInline) {
  Merging m;
  m.Allow();
  engine::Caller who = m.rig.caller();
  who.runs_inline = true;
  Answer answer = m.rig.Start(Merging::Request({1, 2, 3}), who);
  m.rig.engine().RunInline();
  EXPECT_EQ(ExpectMerged(answer, {2, 4, 6}, 1).batch_rows, 3);
  Answer empty = m.Start(Ints());
  EXPECT_EQ(ExpectMerged(empty, {}, 1).batch_rows, 0);
}

TEST(Merge, ABadValueFailsOnlyItsOwnCallAsItWouldAlone) {
  Merging m;
  m.Occupy();
  engine::RunRequest kept = Merging::Request({1, 2});
  kept.call->outputs = {{"out", Delivery::kResident}};
  Answer before = m.Start(std::move(kept));
  Answer bad = m.Start({3, -4});
  Answer after = m.Start({5});
  m.Allow();
  EXPECT_EQ(m.rig.Get(ResidentHandle(before.Get())), Ints({2, 4}));
  EXPECT_TRUE(Failed(bad.status(), kInvalidArgument, "step 1: check: x[1] is -8"));
  ExpectMerged(after, {10}, 1);
  EXPECT_EQ(m.rig.usage().failed_batches, 1);
  EXPECT_TRUE(Eventually([&] { return m.rig.usage().memory.host_bytes == 0; }));
}

TEST(Merge, ABatchThatDoesNotFitRunsCallByCall) {
  Merging m({.limits = {.device_bytes = 64 << 10, .batch_rows = 1 << 20}});
  m.Occupy();
  std::vector<Answer> answers;
  answers.reserve(4);
  for (int32_t i = 0; i < 4; ++i) answers.push_back(m.Start(Ints(4096, i)));
  m.Allow();
  for (int32_t i = 0; i < 4; ++i) ExpectMerged(answers[i], Ints(4096, 2 * i), 1);
  EXPECT_EQ(m.rig.usage().failed_batches, 1);
}

TEST(Merge, EachCallKeepsItsDeadlineAndItsCancellation) {
  Merging m;
  m.Occupy();
  engine::Caller hurried = m.rig.caller();
  hurried.deadline = engine::Clock::now() + std::chrono::milliseconds(20);
  const engine::Caller early = m.rig.cancellable();
  const engine::Caller late = m.rig.cancellable();
  engine::RunRequest kept = Merging::Request({3});
  kept.call->outputs = {{"out", Delivery::kResident}};
  Answer expired = m.rig.Start(Merging::Request({1}), hurried);
  Answer never_runs = m.rig.Start(Merging::Request({2}), early);
  Answer dropped = m.rig.Start(std::move(kept), late);
  Answer patient = m.Start({4});
  m.rig.engine().Cancel(*early.cancelled);
  EXPECT_TRUE(Failed(never_runs.status(), kCancelled));
  EXPECT_TRUE(Failed(expired.status(), kDeadlineExceeded));
  m.Allow(1);
  m.AwaitRuns(2);
  m.rig.engine().Cancel(*late.cancelled);
  m.Allow();
  EXPECT_TRUE(Failed(dropped.status(), kCancelled));
  ExpectMerged(patient, {8}, 2);
  EXPECT_EQ(m.rig.usage().memory.resident_bytes, 0);
}

TEST(Merge, AnUrgentCallWaitsForNoOtherPriority) {
  Merging m;
  m.Occupy();
  Answer normal = m.Start({1});
  engine::Caller urgent = m.rig.caller();
  urgent.priority = engine::Priority::kHigh;
  Answer high = m.rig.Start(Merging::Request({2}), urgent);
  m.AwaitRuns(2);
  EXPECT_EQ(m.rig.usage().queued_requests, 1);
  m.Allow();
  ExpectMerged(high, {4}, 1);
  ExpectMerged(normal, {2}, 1);
}

TEST(Merge, OnlyCallsThatBindTheirOtherInputsAlikeMerge) {
  Merging m({.streams = 1});
  const std::string five = m.rig.Put({5});
  const std::string seven = m.rig.Put({7});
  m.Occupy();
  const auto resident = [&](const std::string& factor) {
    engine::RunRequest request = Merging::Request({1});
    request.call->inputs[1].second = Handle(factor);
    return m.Start(std::move(request));
  };
  engine::RunRequest profiled = Merging::Request({1}, 3);
  profiled.profile = true;
  std::array answers = {m.Start(Merging::Request({1}, 3)), resident(five), resident(seven),
                        m.Start(Merging::Request({1}, 4)), resident(five), m.Start(profiled),
                        m.Start(Merging::Request({2}, 3))};
  // This one must see the change, and those before it must not.
  const Answer change = m.rig.Start({Append(five, 1)});
  Answer later = resident(five);
  m.Allow();
  const std::array<std::pair<int32_t, int>, 7> expected = {
      {{3, 2}, {5, 2}, {7, 1}, {4, 1}, {5, 2}, {3, 1}, {6, 2}}};
  for (size_t i = 0; i < answers.size(); ++i) {
    ExpectMerged(answers[i], {expected[i].first}, expected[i].second);
  }
  ExpectMerged(later, {51}, 1);
}

TEST(Merge, InputsAndOutputsMayBeResidentOrSharedAndAShrunkenRegionFailsOnlyItsCall) {
  Merging m;
  const auto add_region = [&](const std::string& name) {
    const std::string key = "/kernelserve-test-" + engine::RandomHex();
    FileDescriptor file(shm_open(key.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600));
    const Ints values = {1, 2, 3, 0, 0, 0};
    EXPECT_EQ(write(file.get(), values.data(), 24), 24);
    EXPECT_TRUE(Ok(Pending<engine::RegionInfo>([&](const auto& done) {
                     return m.rig.engine().RegisterRegion(
                         m.rig.caller(), {name, engine::PosixKey{key}, 0, 24}, done);
                   }).status()));
    shm_unlink(key.c_str());
    return file;
  };
  const FileDescriptor sound = add_region("sound");
  const FileDescriptor shrunk = add_region("shrunk");
  ASSERT_EQ(ftruncate(shrunk.get(), 0), 0);
  engine::RunRequest shared = Merging::Request({});
  shared.call->inputs[0].second = engine::SharedTensor{IntsSpec(3), "sound", 0};
  shared.call->outputs = {{"out", Delivery::kShared, {"sound", 12}}};
  engine::RunRequest resident = Merging::Request({});
  resident.call->inputs[0].second = Handle(m.rig.Put({5, 6}));
  resident.call->outputs = {{"out", Delivery::kResident}};
  engine::RunRequest lost = Merging::Request({7});
  lost.call->outputs = {{"out", Delivery::kShared, {"shrunk"}}};

  m.Occupy();
  std::array answers = {m.Start(shared), m.Start({4}), m.Start(resident), m.Start(lost),
                        m.Start({8, 9})};
  m.Allow();
  EXPECT_EQ(answers[0].Get()->timing.batch_calls, 5);
  Ints written(6);
  EXPECT_EQ(pread(sound.get(), written.data(), 24, 0), 24);
  EXPECT_EQ(written, Ints({1, 2, 3, 2, 4, 6}));
  ExpectMerged(answers[1], {8}, 5);
  EXPECT_EQ(m.rig.Get(ResidentHandle(answers[2].Get())), Ints({10, 12}));
  EXPECT_TRUE(Failed(answers[3].status(), kFailedPrecondition, "has shrunk"));
  ExpectMerged(answers[4], {16, 18}, 5);
}

TEST(Merge, AFullBatchIsSharedBetweenClientsAndAnOverfullOneStartsAtOnce) {
  Merging m({.limits = {.batch_calls = 4}});
  m.Occupy();
  const auto start = [&](const char* client) {
    engine::Caller who = m.rig.caller();
    who.client = client;
    return m.rig.Start(Merging::Request({1}), who);
  };
  std::array answers = {start("greedy"), start("greedy"), start("greedy"), start("greedy"),
                        start("modest")};
  m.AwaitRuns(2);
  m.Allow();
  for (size_t i = 0; i < answers.size(); ++i) ExpectMerged(answers[i], {2}, i == 3 ? 1 : 4);
}

TEST(Merge, ACallThatFillsMostOfABatchRunsBesideOthers) {
  Merging m({.limits = {.batch_rows = 8}});
  m.Occupy();
  Answer large = m.Start(Ints(5, 1));
  m.AwaitRuns(2);
  m.Allow();
  ExpectMerged(large, Ints(5, 2), 1);
}

TEST(Merge, NearbyTotalsShareAPlanAndAGraph) {
  Merging m;
  std::vector<bool> replayed;
  for (const int calls : {17, 18, 19, 20}) {
    m.Occupy();
    std::vector<Answer> answers;
    answers.reserve(calls);
    for (int32_t i = 0; i < calls; ++i) answers.push_back(m.Start({i}));
    m.Allow(m.runs + 1);
    replayed.push_back(answers[0].Get()->replayed);
    for (int32_t i = 1; i < calls; ++i) ExpectMerged(answers[i], {2 * i}, calls);
  }
  EXPECT_EQ(replayed, std::vector({false, true, true, true}));
  EXPECT_EQ(m.rig.usage().plans.made, 2);
}

TEST(Merge, AFaultOrAHangAnswersEveryCallOfTheBatch) {
  for (const bool hangs : {false, true}) {
    Merging m;
    m.Occupy();
    std::array answers = {m.Start({1}), m.Start({2})};
    m.Allow(1);
    m.AwaitRuns(2);
    if (hangs) {
      m.rig.engine().Fail(Internal("stuck"));
    } else {
      m.rig.device->faulted = true;
      m.Allow();
    }
    for (Answer& answer : answers) EXPECT_TRUE(Failed(answer.status(), kInternal));
  }
}

TEST(Merge, ManyThreadsEachGetTheirOwnAnswers) {
  Merging m({.limits = {.batch_calls = 4}});
  m.Allow();
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int32_t thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&m, thread] {
      for (int32_t i = 0; i < 60; ++i) {
        const int32_t value = (i + thread) % 13 == 0 ? -1 - thread : (100 * i) + thread;
        const Result<engine::RunResult> result = m.Start(Ints(1 + thread, value)).Get();
        if (value < 0) {
          EXPECT_TRUE(Failed(result.status(), kInvalidArgument, StrCat("x[0] is ", 2 * value)));
        } else {
          EXPECT_EQ(InlineInts(result), Ints(1 + thread, 2 * value));
        }
      }
    });
  }
}

TEST(Merge, AProgramThatMixesRowsIsRefusedWithItsStep) {
  Merging m;
  const engine::Step check = Unary("check", Named("x"));
  engine::Step tail = Unary("tail", From(0));
  tail.label = "cut";
  const auto with_axis = [](std::vector<engine::Step> steps, std::vector<std::string> others = {}) {
    return engine::ProgramRequest{
        .steps = std::move(steps), .batch_axis = 0, .unbatched_inputs = std::move(others)};
  };
  const std::vector<std::pair<engine::ProgramRequest, std::string>> cases = {
      {with_axis({check, tail}), "step 1 'cut': tail: it is not known to keep the rows"},
      {with_axis({check, {"scale", {{"x", From(0)}, {"factor", From(0)}}}}),
       "step 1: scale: it mixes the rows of input 'factor'"},
      {with_axis({Append(m.rig.Put({1}), 1), check}), "step 0: append: it changes input 'state'"},
      {with_axis({check, Iota(1)}), "output 'out' has no batch axis"},
      {with_axis({check}, {"x"}), "output 'out' has no batch axis"},
      {with_axis({check}, {"y"}), "'y' is said to be unbatched, but no step uses it"},
      {{.steps = {check}, .batch_axis = 1}, "batch_axis is 1; expected 0"}};
  for (const auto& [request, cause] : cases) {
    EXPECT_TRUE(Failed(m.rig.CreateProgram(request).status(), kInvalidArgument, cause));
  }
}

}  // namespace
}  // namespace kernelserve::testing
