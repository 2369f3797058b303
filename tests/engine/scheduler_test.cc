// How requests behave beside each other.
#include <random>
#include <thread>

#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;
using engine::Delivery;
using PendingRun = Pending<engine::RunResult>;

void ExpectNothingHeld(Rig& rig) {
  EXPECT_TRUE(Eventually([&] { return rig.usage().memory.host_bytes == 0; }));
  const engine::Usage usage = rig.usage();
  EXPECT_EQ(usage.memory.device_bytes, 0);
  EXPECT_EQ(usage.memory.resident_bytes, 0);
  EXPECT_EQ(usage.queued_requests + usage.running_requests, 0);
}

TEST(Scheduler, RequestsOverlapAndSaySo) {
  Rig rig;
  PendingRun held = rig.StartHeld();
  EXPECT_TRUE(rig.Run({Iota(1)})->timing.overlapped);
  rig.ops.Open();
  EXPECT_TRUE(held.Get()->timing.overlapped);
  EXPECT_FALSE(rig.Run({Iota(1)})->timing.overlapped);
}

TEST(Scheduler, TransfersGoOnWhileEveryStreamIsBusy) {
  Rig rig({.streams = 1});
  const PendingRun held = rig.StartHeld();
  EXPECT_EQ(rig.Get(rig.Put({4, 5})), Ints({4, 5}));
  EXPECT_FALSE(held.ready());
}

TEST(Scheduler, ADeadlineFiresWhileTheDeviceIsBusyAndTheRequestNeverRuns) {
  Rig rig({.streams = 1});
  PendingRun held = rig.StartHeld();
  engine::Caller hurried = rig.caller();
  hurried.deadline = engine::Clock::now() + std::chrono::milliseconds(20);
  EXPECT_TRUE(Failed(rig.Start({{Iota(1)}}, hurried).status(), kDeadlineExceeded));
  EXPECT_GE(engine::Clock::now(), hurried.deadline);
  rig.ops.Open();
  EXPECT_TRUE(Ok(held.status()));
  EXPECT_TRUE(Ok(rig.Run({Iota(1)}).status()));
  EXPECT_EQ(rig.ops.started, 2);
}

TEST(Scheduler, ACancelledRequestNeverRunsAndHoldsNobodyUp) {
  Rig rig;
  const std::string state = rig.Put({1});
  PendingRun reader = rig.StartHeld(Unary("copy", Handle(state)));
  const engine::Caller who = rig.cancellable();
  PendingRun change = rig.Start({{Append(state, 2)}}, who);
  PendingRun later = rig.Start({Unary("copy", Handle(state))});
  rig.engine().Cancel(*who.cancelled);
  EXPECT_TRUE(Failed(change.status(), kCancelled));
  EXPECT_EQ(InlineInts(later.Get()), Ints({1}));
  EXPECT_FALSE(reader.ready());
}

TEST(Scheduler, ARunningRequestKeepsItsBuffersWhenCancelledAndLeavesNoOutput) {
  Rig rig;
  const engine::Caller who = rig.cancellable();
  PendingRun run =
      rig.Start({{Delivering(Iota(kMiB, {{"hold", true}}), Delivery::kResident)}}, who);
  ASSERT_TRUE(Eventually([&] { return rig.ops.started == 1; }));
  rig.engine().Cancel(*who.cancelled);
  EXPECT_TRUE(Ok(rig.Run({Iota(1)}).status()));
  EXPECT_GE(rig.usage().memory.device_bytes, 4 * kMiB);
  rig.ops.Open();
  EXPECT_TRUE(Failed(run.status(), kCancelled));
  ExpectNothingHeld(rig);
}

TEST(Scheduler, ReadsAndChangesOfATensorKeepTheirOrder) {
  Rig rig({.streams = 4});
  const std::string state = rig.Put({0});
  PendingRun first = rig.StartHeld(Append(state, 1));
  std::vector<PendingRun> reads;
  for (int digit = 2; digit <= 8; ++digit) {
    reads.push_back(rig.Start({Unary("copy", Handle(state))}));
    rig.Start({Append(state, digit)});
  }
  auto snapshot = rig.TakeSnapshot({state});
  EXPECT_TRUE(Ok(rig.Run({Iota(1)}).status()));  // Unrelated work passes them all.
  rig.ops.Open();
  const Ints expected = {1, 12, 123, 1234, 12345, 123456, 1234567};
  for (size_t i = 0; i < reads.size(); ++i)
    EXPECT_EQ(InlineInts(reads[i].Get()), Ints({expected[i]}));
  EXPECT_EQ(rig.Read(*snapshot.Get()), Ints({12345678}));
}

TEST(Scheduler, AChangeWaitsForASnapshot) {
  Rig rig;
  const std::string state = rig.Put({1});
  engine::Snapshot snapshot = *rig.TakeSnapshot({.handle = state, .version = 0}).Get();
  PendingRun change = rig.Start({Append(state, 2)});
  EXPECT_TRUE(Ok(rig.Run({Iota(1)}).status()));
  EXPECT_EQ(rig.Read(snapshot), Ints({1}));
  EXPECT_FALSE(change.ready());
  snapshot = {};
  EXPECT_TRUE(Ok(change.status()));
  EXPECT_TRUE(Failed(rig.TakeSnapshot({.handle = state, .version = 0}).status(), kAborted,
                     "at version 1, not 0"));
}

TEST(Scheduler, ABenchmarkRunsAlone) {
  Rig rig;
  PendingRun before = rig.StartHeld();
  auto benchmark = rig.Benchmark({.step = Iota(1), .warmups = 0, .samples = 50});
  int started_before_next = 0;
  Pending<engine::RunResult> after([&](const auto& done) {
    return rig.engine().Run(rig.caller(), {{Iota(1)}}, [&, done](auto result) {
      started_before_next = rig.ops.started - 1;
      done(std::move(result));
    });
  });
  // This gives idle stream workers the time to misbehave.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_EQ(rig.ops.started, 1);
  rig.ops.Open();
  EXPECT_TRUE(Ok(benchmark.status()));
  EXPECT_FALSE(after.Get()->timing.overlapped);
  EXPECT_EQ(started_before_next, 51);
}

TEST(Scheduler, AWaitingBenchmarkThatIsCancelledLetsOthersThrough) {
  Rig rig;
  const PendingRun held = rig.StartHeld();
  const engine::Caller who = rig.cancellable();
  Pending<engine::BenchmarkResult> benchmark(
      [&](const auto& done) { return rig.engine().Benchmark(who, {Iota(1)}, done); });
  PendingRun after = rig.Start({Iota(1)});
  rig.engine().Cancel(*who.cancelled);
  EXPECT_TRUE(Failed(benchmark.status(), kCancelled));
  EXPECT_TRUE(Ok(after.status()));
  EXPECT_EQ(rig.Get(rig.Put({1})), Ints({1}));
}

TEST(Scheduler, RequestsThatFitOneAtATimeWaitForMemory) {
  Rig rig({.limits = {.device_bytes = 8 * kMiB}});
  std::vector<PendingRun> runs;
  runs.push_back(rig.StartHeld(Iota(1, {{"workspace", 5 * kMiB}})));
  for (int i = 0; i < 12; ++i)
    runs.push_back(rig.Start({Iota(1, {{"workspace", (4 + i % 3) * kMiB}})}));
  rig.ops.Open();
  for (PendingRun& run : runs) EXPECT_TRUE(Ok(run.status()));
  EXPECT_LE(rig.device->peak_bytes, 8 * kMiB);
  ExpectNothingHeld(rig);
}

TEST(Scheduler, ABurstIsRefusedAtTheBudget) {
  Rig rig({.limits = {.device_bytes = 16 * kMiB, .host_bytes = 8 * kMiB}, .streams = 1});
  const PendingRun held = rig.StartHeld();
  const engine::Caller who = rig.cancellable();
  const std::vector<engine::RunRequest> kinds = {
      {{Iota(1)}, {Bytes(Ints(kMiB / 4))}},                  // Large requests.
      {{Iota(kMiB / 4)}},                                    // Small ones with large replies,
      {{Delivering(Iota(kMiB / 2), Delivery::kResident)}}};  // or with large resident outputs.
  for (const engine::RunRequest& request : kinds) {
    *who.cancelled = false;
    std::vector<PendingRun> burst;
    burst.reserve(20);
    for (int i = 0; i < 20; ++i) burst.push_back(rig.Start(request, who));
    EXPECT_GE(rig.usage().queued_requests, 7);
    EXPECT_LE(rig.usage().queued_requests, 8);
    rig.engine().Cancel(*who.cancelled);
    EXPECT_TRUE(Failed(burst.back().status(), kResourceExhausted, "of the server's"));
    burst.pop_back();
    for (PendingRun& run : burst) EXPECT_FALSE(run.status().ok());
  }
}

TEST(Scheduler, TheQueueIsBoundedInLength) {
  Rig rig({.limits = {.queued_jobs = 2}, .streams = 1});
  const PendingRun held = rig.StartHeld();
  for (int i = 0; i < 2; ++i) rig.Start({Iota(1)});
  EXPECT_TRUE(Failed(rig.Run({Iota(1)}).status(), kResourceExhausted, "limit of 2 requests"));
}

TEST(Scheduler, AFullDeviceFailsOnlyTheRequestThatNeedsMore) {
  Rig rig;
  rig.device->capacity_bytes = 4 * kMiB;
  EXPECT_TRUE(Ok(rig.Run({Iota(1, {{"workspace", 3 * kMiB}})}).status()));
  // This fits only once the idle block of the first has been given back.
  EXPECT_TRUE(Ok(rig.Run({Iota(1, {{"workspace", 2 * kMiB}})}).status()));
  EXPECT_TRUE(Failed(rig.Run({Iota(1, {{"workspace", 5 * kMiB}})}).status(), kResourceExhausted));
  EXPECT_TRUE(Failed(rig.Create(IntsSpec(2 * kMiB)).status(), kResourceExhausted));
  EXPECT_EQ(InlineInts(rig.Run({Iota(2)})), Ints({0, 1}));
  ExpectNothingHeld(rig);
}

TEST(Scheduler, ADeviceFaultFailsEveryoneAndNamesTheWork) {
  std::vector<std::string> faults;
  Rig rig(
      {.streams = 1, .on_fault = [&](const Status& fault) { faults.push_back(fault.message()); }});
  PendingRun running =
      rig.StartHeld(Delivering(Iota(7, {{"fail", "device_fault"}}), Delivery::kResident));
  PendingRun queued = rig.Start({Iota(1)});
  rig.ops.Open();
  EXPECT_TRUE(Failed(running.status(), kInternal, "illegal memory access"));
  EXPECT_TRUE(Failed(queued.status(), kUnavailable, "device has failed"));
  EXPECT_TRUE(Failed(rig.Run({Iota(1)}).status(), kUnavailable));
  EXPECT_TRUE(Failed(rig.Create(IntsSpec(1)).status(), kUnavailable));
  EXPECT_TRUE(Failed(rig.engine().health(), kUnavailable));
  ASSERT_EQ(faults.size(), 1U);
  EXPECT_NE(faults[0].find("n=7"), std::string::npos) << faults[0];
  EXPECT_EQ(rig.ops.started, 1);
  ExpectNothingHeld(rig);
}

TEST(Scheduler, StopFinishesWhatRunsAndAnswersWhatWaits) {
  Rig rig({.streams = 1});
  PendingRun running = rig.StartHeld(Iota(2));
  PendingRun queued = rig.Start({Iota(1)});
  const std::jthread stopper([&] { rig.engine().Stop(); });
  EXPECT_TRUE(Failed(queued.status(), kUnavailable, "shutting down"));
  rig.ops.Open();
  EXPECT_EQ(InlineInts(running.Get()), Ints({0, 1}));
}

// One client of the test below.
void RaceRequests(Rig& rig, const std::string& shared, uint32_t seed) {
  std::mt19937 random(seed);
  for (int i = 0; i < 250; ++i) {
    const std::string own = rig.Put({i});
    engine::Caller who = rig.cancellable();
    if (random() % 3 == 0)
      who.deadline = engine::Clock::now() + std::chrono::microseconds(random() % 400);
    const engine::Step other =
        random() % 2 == 0 ? Append(shared, 0) : Unary("copy", Handle(shared));
    const auto workspace = static_cast<int64_t>(random() % 3) * kMiB;
    const engine::Step mul = {
        "mul", {{"x", Handle(own)}, {"w", Handle(own)}}, {{"workspace", workspace}}};
    PendingRun run = rig.Start({{other, Delivering(mul, Delivery::kResident)}}, who);
    EXPECT_TRUE(Ok(rig.Release(own)));
    if (random() % 3 == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
      rig.engine().Cancel(*who.cancelled);
    }
    if (i % 50 == 0) {
      EXPECT_TRUE(Ok(rig.Benchmark({.step = Iota(1), .warm_cache = true}).status()));
    }
    const auto result = run.Get();
    if (result.ok()) {
      EXPECT_EQ(rig.Get(ResidentHandle(result)), Ints({2 * i * i}));
      EXPECT_TRUE(Ok(rig.Release(ResidentHandle(result))));
    } else if (result.status().code() != kCancelled) {
      EXPECT_TRUE(Failed(result.status(), kDeadlineExceeded));
    }
  }
}

TEST(Scheduler, CancelsDeadlinesAndReleasesRaceCompletionWithoutALeak) {
  Rig rig({.limits = {.device_bytes = 3 * kMiB}});
  const std::string shared = rig.Put({0});
  std::vector<std::jthread> clients(4);
  for (uint32_t seed = 0; seed < clients.size(); ++seed) {
    clients[seed] = std::jthread([&, seed] { RaceRequests(rig, shared, seed); });
  }
  clients.clear();
  EXPECT_TRUE(Ok(rig.Release(shared)));
  EXPECT_TRUE(Eventually([&] { return rig.usage().memory.resident_bytes == 0; }));
  ExpectNothingHeld(rig);
  EXPECT_LE(rig.device->peak_bytes, 3 * kMiB);
}

}  // namespace
}  // namespace kernelserve::testing
