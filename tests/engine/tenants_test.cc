// Many clients on one device: identities, fair shares, overload and hung jobs.
#include <absl/synchronization/mutex.h>
#include <gmock/gmock.h>

#include <thread>

#include "server/engine/schedule/fair_queue.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

using engine::Priority;
using ::testing::HasSubstr;
using enum StatusCode;

TEST(Identities, SeeOnlyTheirOwnSessions) {
  Rig rig;
  rig.identity = "alice";
  const std::string in_default = rig.Put({1});
  const std::string session = rig.store().OpenSession(0, {"alice"})->name;
  for (const char* other : {"bob", ""}) {
    rig.identity = other;
    EXPECT_TRUE(Failed(rig.Run({Unary("copy", Handle(in_default))}).status(), kNotFound));
    EXPECT_TRUE(Failed(rig.store().FindSession(session, {other}).status(), kNotFound));
    EXPECT_TRUE(Failed(rig.store().CloseSession(session, {other}), kNotFound));
  }
  rig.identity = "alice";
  EXPECT_EQ(rig.Get(in_default), Ints{1});
  EXPECT_TRUE(Ok(rig.store().CloseSession(session, {"alice"})));
}

TEST(Identities, HaveOneQuotaForAllTheirSessions) {
  Rig rig({.limits = {.session_bytes = 100, .sessions = 4}});
  rig.identity = "alice";
  ASSERT_TRUE(Ok(rig.Create(IntsSpec(20), true).status()));
  rig.session = rig.store().OpenSession(0, {"alice"})->name;
  EXPECT_TRUE(Failed(rig.Create(IntsSpec(6)).status(), kResourceExhausted, "this identity"));
  EXPECT_TRUE(Ok(rig.store().OpenSession(0, {"alice"}).status()));
  EXPECT_TRUE(
      Failed(rig.store().OpenSession(0, {"alice"}).status(), kResourceExhausted, "2 sessions"));
  EXPECT_TRUE(Ok(rig.store().CloseSession(rig.session, {"alice"})));
  EXPECT_TRUE(Ok(rig.store().OpenSession(0, {"alice"}).status()));
  rig.identity = "bob";
  rig.session = "";
  EXPECT_TRUE(Ok(rig.Create(IntsSpec(25)).status()));
}

// Queues jobs behind a held one, and notes the order in which they are answered.
class Fairness : public ::testing::Test {
 protected:
  void Add(char client, int count, double seconds = 1, Priority priority = Priority::kNormal,
           const std::shared_ptr<std::atomic<bool>>& cancelled = nullptr) {
    engine::Caller who = rig_.caller();
    who.client = {client};
    who.priority = priority;
    who.cancelled = cancelled;
    const auto note = [this, client](const Result<engine::RunResult>& result) {
      const absl::MutexLock lock(&mutex_);
      if (result.ok()) order_ += client;
      --unanswered_;
    };
    for (int i = 0; i < count; ++i) {
      ++unanswered_;
      ASSERT_TRUE(Ok(rig_.engine().Run(who, {{Iota(1, {{"seconds", seconds}})}}, note)));
    }
  }

  std::string Order() {
    rig_.ops.Open();
    EXPECT_TRUE(Eventually([&] { return unanswered_ == 0; }));
    const absl::MutexLock lock(&mutex_);
    return order_;
  }

  absl::Mutex mutex_;
  std::string order_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int> unanswered_ = 0;
  Rig rig_{{.streams = 1}};
  Pending<engine::RunResult> held_ = rig_.StartHeld();
};

TEST_F(Fairness, ALateClientDoesNotWaitForAnotherOnesBacklog) {
  Add('a', 5);
  Add('b', 2);
  EXPECT_EQ(rig_.usage().queued_seconds, 7);
  EXPECT_EQ(Order(), "ababaaa");
  EXPECT_EQ(rig_.usage().queued_seconds, 0);
}

TEST_F(Fairness, SharesTimeAndNotRequests) {
  Add('a', 2, 3.5);
  Add('b', 8);
  EXPECT_EQ(Order(), "bbbabbbabb");
}

TEST_F(Fairness, AHigherPriorityGoesFirstButStarvesNobody) {
  Add('l', 1, 1, Priority::kLow);
  Add('n', 2);
  Add('h', 20, 1, Priority::kHigh);
  const std::string order = Order();
  EXPECT_NEAR(order.find('n'), 15.5, 0.5) << order;
  EXPECT_EQ(order.substr(21), "nl");
}

TEST_F(Fairness, CancelledJobsCostNothing) {
  const auto flag = std::make_shared<std::atomic<bool>>();
  Add('a', 50, 1, Priority::kNormal, flag);
  Add('a', 2);
  Add('b', 2);
  rig_.engine().Cancel(*flag);
  EXPECT_EQ(Order(), "abab");
}

TEST(FairQueue, AFlowSavesNothingUpWhileItIsBlocked) {
  struct Idle final : engine::Job {
    explicit Idle(char client) : Job(engine::JobKind::kCompute, {.client = {client}}) {}
    Status Execute(engine::StreamWorker& /*worker*/) override { return {}; }
    Reply TakeReply() override { return nullptr; }
  };
  engine::FairQueue queue;
  for (uint64_t id = 0; id < 20; ++id) queue.Push({id, std::make_unique<Idle>(id < 5 ? 'a' : 'b')});
  std::string order;
  while (order.size() < 14) {
    const auto may_start = [&](const auto& entry) { return order.size() >= 10 || entry.id >= 5; };
    order += queue.Start(*queue.Next(may_start)).job->caller().client;
  }
  EXPECT_GT(std::ranges::count(order.substr(10), 'b'), 0) << order;
}

Pending<engine::RunResult> StartAs(Rig& rig, const std::string& client, int64_t ints = 1) {
  engine::Caller who = rig.caller();
  who.client = client;
  const engine::Step step = Unary("copy", engine::InlineInput{IntsSpec(ints)}, {{"seconds", 1.0}});
  return rig.Start({{Delivering(step, engine::Delivery::kResident)}, {Bytes(Ints(ints))}}, who);
}

TEST(Overload, OneClientCannotFillTheQueueAndIsToldWhenToRetry) {
  Rig rig({.limits = {.queued_jobs = 8}, .streams = 1});
  const auto held = rig.StartHeld();
  for (int i = 0; i < 6; ++i) ASSERT_FALSE(StartAs(rig, "greedy").ready());
  const Status refused = StartAs(rig, "greedy").status();
  EXPECT_TRUE(Failed(refused, kResourceExhausted, "its share"));
  EXPECT_EQ(refused.retry_after_ms(), 1500);
  for (int i = 0; i < 2; ++i) ASSERT_FALSE(StartAs(rig, "modest").ready());
  const Status full = StartAs(rig, "modest").status();
  EXPECT_TRUE(Failed(full, kResourceExhausted, "limit of 8"));
  EXPECT_EQ(full.retry_after_ms(), 2000);
}

TEST(Overload, OnlyARequestThatCouldFitGetsAHint) {
  Rig rig({.limits = {.host_bytes = kMiB}, .streams = 1});
  const auto held = rig.StartHeld();
  ASSERT_FALSE(StartAs(rig, "a", 120'000).ready());
  EXPECT_TRUE(Failed(StartAs(rig, "a", 100'000).status(), kResourceExhausted, "its share"));
  ASSERT_FALSE(StartAs(rig, "b", 100'000).ready());
  EXPECT_GT(StartAs(rig, "c", 100'000).status().retry_after_ms(), 0);
  const Status never = StartAs(rig, "c", 300'000).status();
  EXPECT_TRUE(Failed(never, kResourceExhausted, "host memory"));
  EXPECT_EQ(never.retry_after_ms(), 0);
}

TEST(Overload, RepliesThatAreNotReadCountAgainstTheirClient) {
  Rig rig({.limits = {.host_bytes = kMiB}});
  const auto run_as = [&](const char* client) {
    engine::Caller who = rig.caller();
    who.client = client;
    return rig.Start({{Iota(110'000)}}, who).Get();
  };
  {
    const auto unread = run_as("a");
    ASSERT_TRUE(Ok(unread.status()));
    EXPECT_TRUE(Failed(run_as("a").status(), kResourceExhausted, "its share"));
    EXPECT_TRUE(Ok(run_as("b").status()));
  }
  EXPECT_TRUE(Ok(run_as("a").status()));
}

TEST(Watchdog, AnswersEveryCallerWhenAJobHangs) {
  std::promise<Status> fault;
  Rig rig({.limits = {.watchdog_seconds = 1}, .streams = 1, .on_fault = [&](const Status& cause) {
             fault.set_value(cause);
           }});
  auto hung = rig.StartHeld(Iota(77));
  auto waiting = rig.Start({Iota(1)});
  EXPECT_TRUE(Failed(hung.status(), kInternal, "watchdog"));
  EXPECT_TRUE(Failed(waiting.status(), kUnavailable, "the device has failed"));
  EXPECT_TRUE(Failed(rig.engine().health(), kUnavailable));
  EXPECT_THAT(fault.get_future().get().message(), AllOf(HasSubstr("iota"), HasSubstr("n=77")));
}

TEST(Watchdog, AllowsForAJobsEstimateAndItsNeighbours) {
  Rig rig({.limits = {.watchdog_seconds = 0.01}});
  auto slow = rig.StartHeld(Iota(1, {{"seconds", 10.0}}));
  auto behind_it = rig.StartHeld();
  std::this_thread::sleep_for(std::chrono::milliseconds(400));
  rig.ops.Open();
  EXPECT_TRUE(Ok(slow.status()));
  EXPECT_TRUE(Ok(behind_it.status()));
}

}  // namespace
}  // namespace kernelserve::testing
