// Resident tensors, sessions, and the bookkeeping under them.
#include <random>

#include "kernels/harness/rng.h"
#include "server/engine/plan/scratch_layout.h"
#include "server/engine/preload.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;

Status Use(Rig& rig, const std::string& handle) {
  return rig.Run({Unary("copy", Handle(handle))}).status();
}

TEST(Upload, KeepsTheLastOfOverlappingWrites) {
  Rig rig;
  const std::string handle = rig.Create(IntsSpec(2))->handle;
  std::vector<Pending<int64_t>> writes;
  for (int32_t i = 1; i <= 50; ++i) {
    writes.emplace_back([&](engine::Callback<int64_t> done) {
      return rig.engine().Write(rig.caller(), handle, 0, Bytes({i, -i}), std::move(done));
    });
  }
  for (Pending<int64_t>& write : writes) EXPECT_TRUE(Ok(write.status()));
  ASSERT_TRUE(Ok(rig.Seal(handle)));
  EXPECT_EQ(rig.Get(handle), Ints({50, -50}));
}

TEST(Store, ATensorIsUnreadableUntilEveryByteIsWrittenAndSealed) {
  Rig rig;
  const std::string handle = rig.Create(IntsSpec(5))->handle;
  EXPECT_TRUE(Ok(rig.Write(handle, 12, {4, 5})));
  EXPECT_TRUE(Ok(rig.Write(handle, 0, {1})));
  EXPECT_TRUE(Failed(rig.Seal(handle), kFailedPrecondition, "bytes 4 to 12 of 20"));
  EXPECT_TRUE(Ok(rig.Write(handle, 4, {2, 3, 4})));
  EXPECT_TRUE(Failed(Use(rig, handle), kFailedPrecondition, "not sealed"));
  EXPECT_TRUE(Failed(rig.TakeSnapshot({handle}).status(), kFailedPrecondition, "not sealed"));
  EXPECT_TRUE(Ok(rig.Seal(handle)));
  EXPECT_TRUE(Ok(rig.Seal(handle)));
  EXPECT_TRUE(Failed(rig.Write(handle, 0, {9}), kFailedPrecondition, "is sealed"));
  EXPECT_EQ(rig.Get(handle), Ints({1, 2, 3, 4, 5}));
}

TEST(Store, AChunkThatIsStillOnItsWayBlocksTheSeal) {
  Rig rig;
  const std::string handle = rig.Create(IntsSpec(1))->handle;
  EXPECT_TRUE(Ok(rig.Write(handle, 0, {1})));
  const auto tensor = *rig.store().BeginWrite(*rig.caller().session, handle, 0, 4);
  EXPECT_TRUE(Failed(rig.Seal(handle), kFailedPrecondition, "write is in progress"));
  EXPECT_TRUE(Ok(rig.store().EndWrite(*tensor, {})));
  EXPECT_TRUE(Ok(rig.Seal(handle)));
}

TEST(Store, ARefusedChunkCountsAsUnwritten) {
  Rig rig;
  const std::string handle = rig.Create(IntsSpec(1))->handle;
  const engine::Caller gone = rig.cancellable();
  rig.engine().Cancel(*gone.cancelled);
  EXPECT_TRUE(Failed(rig.engine().Write(gone, handle, 0, Bytes({1}), nullptr), kCancelled));
  EXPECT_TRUE(Failed(rig.Seal(handle), kFailedPrecondition, "bytes 0 to 4"));
}

TEST(Store, RangesAreCheckedWithoutOverflow) {
  Rig rig;
  const std::string unsealed = rig.Create(IntsSpec(2))->handle;
  const std::string sealed = rig.Put({1, 2});
  for (const uint64_t bad : {uint64_t{9}, uint64_t{1} << 63, ~uint64_t{0} - 3, ~uint64_t{0}}) {
    EXPECT_TRUE(Failed(rig.Write(unsealed, bad, {1}), kOutOfRange));
    EXPECT_TRUE(Failed(rig.TakeSnapshot({sealed, bad}).status(), kOutOfRange));
    EXPECT_TRUE(Failed(rig.TakeSnapshot({sealed, 4, bad}).status(), kOutOfRange));
  }
  EXPECT_TRUE(Failed(rig.Write(unsealed, 5, {1}), kOutOfRange, "which has 8 bytes"));
  EXPECT_EQ(rig.Read(*rig.TakeSnapshot({sealed, 4}).Get()), Ints({2}));
  EXPECT_EQ(rig.Read(*rig.TakeSnapshot({sealed, 8}).Get()), Ints());
}

TEST(Store, ZerosNeverShowTheLastUsersBytes) {
  Rig rig;
  EXPECT_TRUE(Ok(rig.Release(rig.Put(Ints(100, 7)))));
  EXPECT_EQ(rig.Get(rig.Create(IntsSpec(100), true)->handle), Ints(100, 0));
  EXPECT_EQ(rig.device->allocated_bytes, engine::BlockBytes(400));  // It is the same block.
}

TEST(Store, AMissingHandleSaysWhy) {
  Rig rig;
  const std::string released = rig.Put({1});
  EXPECT_TRUE(Ok(rig.Release(released)));
  EXPECT_TRUE(Failed(Use(rig, released), kNotFound, "released"));
  EXPECT_TRUE(Failed(Use(rig, Rig().Put({1})), kNotFound, "restarted"));
  EXPECT_TRUE(Failed(Use(rig, "w\n"), kNotFound, "'w\\x0a' was not found: it is not a name"));
  EXPECT_TRUE(Failed(rig.store().FindSession(Rig().store().OpenSession(0)->name).status(),
                     kNotFound, "restarted"));
}

TEST(Store, ReleaseTakesEveryKnownHandleEvenBesideAnUnknownOne) {
  Rig rig;
  const std::vector<std::string> handles = {rig.Put({1}), "unknown", rig.Put({2})};
  EXPECT_TRUE(Failed(rig.store().Release(*rig.caller().session, handles), kNotFound, "'unknown'"));
  EXPECT_EQ(rig.usage().memory.device_bytes, 0);
}

TEST(Store, ATensorReleasedInUseOutlivesItsRequests) {
  Rig rig({.streams = 1});
  const std::string handle = rig.Put({1, 2});
  auto running = rig.StartHeld(Unary("copy", Handle(handle)));
  auto queued = rig.Start({Unary("copy", Handle(handle))});
  EXPECT_TRUE(Ok(rig.Release(handle)));
  EXPECT_TRUE(Ok(rig.Release(rig.Put({8, 9}))));  // It would take the block, were that free.
  rig.ops.Open();
  EXPECT_EQ(InlineInts(running.Get()), Ints({1, 2}));
  EXPECT_EQ(InlineInts(queued.Get()), Ints({1, 2}));
  EXPECT_EQ(rig.usage().memory.device_bytes, 0);
}

TEST(Store, AnAbandonedUploadIsReclaimedEvenInABusyDefaultSession) {
  Rig rig({.limits = {.upload_idle_seconds = 10}});
  const std::string sealed = rig.Put({1});
  const std::string abandoned = rig.Create(IntsSpec(kMiB))->handle;
  const std::string slow = rig.Create(IntsSpec(3))->handle;
  EXPECT_TRUE(Ok(rig.Write(abandoned, 0, {1})));
  for (uint64_t i = 0; i < 3; ++i) {
    rig.Advance(6);
    EXPECT_TRUE(Ok(rig.Write(slow, 4 * i, {1})));
  }
  EXPECT_TRUE(Failed(rig.Seal(abandoned), kNotFound, "expired after 10 seconds"));
  EXPECT_LT(rig.usage().memory.device_bytes, kMiB);
  EXPECT_TRUE(Ok(rig.Seal(slow)));
  EXPECT_TRUE(Ok(Use(rig, sealed)));
}

TEST(Sessions, DoNotSeeEachOthersTensors) {
  Rig rig;
  const std::string owner = rig.session = rig.store().OpenSession(0)->name;
  const std::string handle = rig.Put({1});
  for (const std::string& other : {rig.store().OpenSession(0)->name, std::string()}) {
    rig.session = other;
    EXPECT_TRUE(Failed(Use(rig, handle), kNotFound));
    EXPECT_TRUE(Failed(rig.Release(handle), kNotFound));
    EXPECT_TRUE(rig.store().List(*rig.caller().session, {})->empty());
  }
  rig.session = owner;
  EXPECT_EQ(rig.Get(handle), Ints({1}));
}

TEST(Sessions, HaveQuotasOfTheirOwn) {
  Rig rig({.limits = {.session_bytes = 100, .session_tensors = 2, .sessions = 1}});
  const std::string handle = rig.Put(Ints(20));
  EXPECT_TRUE(
      Failed(rig.Create(IntsSpec(6)).status(), kResourceExhausted, "80 of its quota of 100"));
  EXPECT_TRUE(Failed(rig.Run({Delivering(Iota(6), engine::Delivery::kResident)}).status(),
                     kResourceExhausted, "quota"));
  rig.Put(Ints(5));
  EXPECT_TRUE(Failed(rig.Create(IntsSpec(0)).status(), kResourceExhausted, "limit of 2 tensors"));
  EXPECT_TRUE(Ok(rig.Release(handle)));
  EXPECT_TRUE(Ok(rig.Create(IntsSpec(20)).status()));

  rig.session = rig.store().OpenSession(0)->name;
  EXPECT_TRUE(Ok(rig.Create(IntsSpec(25)).status()));
  EXPECT_TRUE(Failed(rig.store().OpenSession(0).status(), kResourceExhausted, "1 sessions"));
}

TEST(Sessions, ExpireOnlyWhenIdle) {
  Rig rig({.limits = {.session_idle_seconds = 100}});
  EXPECT_EQ(rig.store().OpenSession(1e300)->idle_seconds, 100);
  EXPECT_TRUE(Failed(rig.store().OpenSession(-1).status(), kInvalidArgument));
  rig.Put({1});
  rig.session = rig.store().OpenSession(10)->name;
  const std::string handle = rig.Put({2});
  for (int i = 0; i < 3; ++i) {
    rig.Advance(8);
    EXPECT_TRUE(Ok(Use(rig, handle)));
  }
  auto long_call = rig.StartHeld();
  rig.Advance(50);
  rig.ops.Open();
  EXPECT_TRUE(Ok(long_call.status()));
  EXPECT_EQ(rig.usage().store.tensors, 2);

  rig.Advance(11);
  EXPECT_TRUE(Failed(rig.store().FindSession(rig.session).status(), kNotFound, "expired after 10"));
  rig.session = rig.store().OpenSession(0)->name;
  EXPECT_TRUE(Failed(Use(rig, handle), kNotFound, "expired after 10"));
  EXPECT_EQ(rig.usage().store.tensors, 1);
  rig.Advance(20);  // The default session is emptied, but stays.
  EXPECT_EQ(rig.usage().memory.device_bytes, 0);
  EXPECT_TRUE(Ok(rig.store().FindSession("").status()));
}

TEST(DefaultSession, LetsEachTensorExpireByItsOwnIdleTime) {
  Rig rig({.limits = {.session_idle_seconds = 100}});
  const std::string busy = rig.Put({1});
  const std::string idle = rig.Put({2});
  auto long_call = rig.StartHeld(Unary("copy", Handle(rig.Put({3}))));
  for (const int tensors : {3, 2, 2}) {
    EXPECT_TRUE(Ok(Use(rig, busy)));
    rig.Advance(60);
    EXPECT_EQ(rig.usage().store.tensors, tensors);
  }
  EXPECT_TRUE(Failed(Use(rig, idle), kNotFound, "expired after 100 seconds"));
}

TEST(DefaultSession, ListsItsTensorsOnlyToAnAuthenticatedOwner) {
  Rig rig;
  const std::string handle = rig.Put({1});
  EXPECT_TRUE(rig.store().List(*rig.caller().session, {})->empty());
  EXPECT_EQ(rig.store().List(*rig.caller().session, {&handle, 1})->size(), 1);
  rig.identity = "alice";
  rig.Put({1});
  EXPECT_EQ(rig.store().List(*rig.caller().session, {})->size(), 1);
}

TEST(Sessions, ClosingOneDropsTheOutputsOfItsRunningRequests) {
  Rig rig;
  rig.session = rig.store().OpenSession(0)->name;
  auto run =
      rig.StartHeld(Delivering(Unary("copy", Handle(rig.Put({1}))), engine::Delivery::kResident));
  EXPECT_TRUE(Ok(rig.store().CloseSession(rig.session)));
  rig.ops.Open();
  EXPECT_TRUE(Failed(run.status(), kNotFound, "closed"));
  EXPECT_EQ(rig.usage().memory.device_bytes, 0);
  EXPECT_TRUE(Failed(rig.store().CloseSession(""), kInvalidArgument));
}

TEST(WrittenRanges, AgreesWithABitmap) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::string written(1 + (random() % 60), '-');
    const int64_t size = std::ssize(written);
    engine::WrittenRanges coverage(size);
    for (size_t gap = 0; gap != std::string::npos; gap = written.find('-')) {
      const int64_t end = std::min(written.find('#', gap), written.size());
      ASSERT_EQ(coverage.FirstGap(), (engine::ByteRange{static_cast<int64_t>(gap), end})) << seed;
      const auto begin = static_cast<int64_t>(random() % size);
      const int64_t length = std::min(static_cast<int64_t>(random() % 8), size - begin);
      ASSERT_TRUE(Ok(coverage.Add({begin, begin + length})));
      written.replace(begin, length, length, '#');
    }
    EXPECT_EQ(coverage.FirstGap(), std::nullopt);
  }
}

TEST(WrittenRanges, RefusesTooManyPiecesButCanStillBeCompleted) {
  engine::WrittenRanges coverage(1000);
  for (int64_t i = 0; i < 256; ++i) ASSERT_TRUE(Ok(coverage.Add({2 * i, (2 * i) + 1})));
  EXPECT_TRUE(Failed(coverage.Add({900, 901}), kResourceExhausted, "separate pieces"));
  EXPECT_TRUE(Ok(coverage.Add({0, 1000})));
  EXPECT_EQ(coverage.FirstGap(), std::nullopt);
}

TEST(ScratchLayout, NeverOverlapsLiveBuffers) {
  struct Placed {
    int64_t begin, end;
    int last_step;
  };
  Rng rng(1);
  engine::ScratchLayout layout;
  std::vector<Placed> placed;
  for (int step = 0; step < 300; ++step) {
    for (int i = 0; i < 3; ++i) {
      const int64_t bytes = rng.Between(1, 3000);
      const int last_step = step + static_cast<int>(rng.Between(0, 5));
      const int64_t begin = layout.Place(bytes, last_step);
      ASSERT_EQ(begin % kAlignment, 0);
      ASSERT_LE(begin + bytes, layout.bytes());
      for (const Placed& other : placed) {
        ASSERT_TRUE(other.last_step < step || other.end <= begin || begin + bytes <= other.begin);
      }
      placed.push_back({begin, begin + bytes, last_step});
    }
    layout.EndStep(step);
  }
  EXPECT_LT(layout.bytes(), 60'000);  // Of 1.3 MB in all.
}

TEST(MemoryPool, BlocksWasteLittle) {
  for (int64_t bytes = 0; bytes < int64_t{1} << 47; bytes += 1 + (bytes / 7)) {
    const int64_t block = engine::BlockBytes(bytes);
    ASSERT_GE(block, bytes);
    ASSERT_LE(block - bytes, std::clamp<int64_t>(bytes / 8, 512, 16 * kMiB));
    ASSERT_EQ(engine::BlockBytes(block), block);
  }
}

TEST(MemoryPool, TrimsOnlyIdleBlocksThatAreOld) {
  FakeDevice device;
  engine::Budget budget(kMiB);
  const auto pool = std::make_shared<engine::MemoryPool>(
      [&](int64_t bytes) { return device.Allocate(bytes); }, kMiB, kMiB);
  const auto before = engine::Clock::now();
  const auto in_use = pool->Allocate(budget.TryReserve(512).value());
  EXPECT_TRUE(Ok(pool->Allocate(budget.TryReserve(1024).value()).status()));
  EXPECT_EQ(budget.used(), 512);
  pool->Trim(before);
  EXPECT_EQ(device.allocated_bytes, 1536);
  pool->Trim(engine::Clock::time_point::max());
  EXPECT_EQ(device.allocated_bytes, 512);
  EXPECT_EQ(pool->held_bytes(), 512);
}

Status Preload(Rig& rig, const std::string& name, const Ints& values) {
  return engine::Preload(rig.engine(), name, {IntsSpec(std::ssize(values)), values.data()});
}

TEST(Preloaded, ServesEverySessionAndNeverExpires) {
  Rig rig;
  ASSERT_TRUE(Ok(Preload(rig, "layer.0.w", {1, 2, 3})));
  ASSERT_TRUE(Ok(Preload(rig, "empty", {})));
  rig.Advance(1e6);
  for (const std::string& session : {std::string(), rig.store().OpenSession(0)->name}) {
    rig.session = session;
    EXPECT_EQ(InlineInts(rig.Run({Unary("copy", Handle("layer.0.w"))})), Ints({1, 2, 3}));
    EXPECT_EQ(rig.Get("empty"), Ints());
    EXPECT_TRUE(rig.store().List(*rig.caller().session, {})->empty());
  }
  EXPECT_EQ(rig.usage().store.tensors, 2);
}

TEST(Preloaded, CannotBeChangedReleasedOrReplaced) {
  constexpr StatusCode kRefused = StatusCode::kFailedPrecondition;
  Rig rig;
  ASSERT_TRUE(Ok(Preload(rig, "w", {1, 2})));
  EXPECT_TRUE(Failed(rig.Run({Append("w", 7)}).status(), kRefused, "'w' is preloaded"));
  EXPECT_TRUE(Failed(rig.Write("w", 0, {9}), kRefused, "cannot be written"));
  EXPECT_TRUE(Failed(rig.Release("w"), kRefused, "never released"));
  EXPECT_TRUE(Failed(Preload(rig, "w", {9}), StatusCode::kInvalidArgument, "has this name"));
  EXPECT_TRUE(Failed(Preload(rig, "", {9}), StatusCode::kInvalidArgument, "needs a name"));
  EXPECT_EQ(rig.Get("w"), Ints({1, 2}));
}

TEST(Preloaded, AreListedAndAnUnusableOneFailsOnlyWhenUsed) {
  Rig rig;
  ASSERT_TRUE(Ok(Preload(rig, "w", {1, 2})));
  ASSERT_TRUE(Ok(rig.store().PreloadUnusable("odd", "its dtype is F8_E5M2")));
  ASSERT_EQ(rig.store().ListPreloaded().size(), 1);
  EXPECT_EQ(rig.store().ListPreloaded()[0].handle, "w");
  EXPECT_TRUE(
      Failed(Use(rig, "odd"), kFailedPrecondition, "'odd' cannot be used: its dtype is F8"));
  EXPECT_TRUE(Failed(Preload(rig, "odd", {1}), kInvalidArgument, "has this name"));
}

TEST(Preloaded, CountsAgainstTheDeviceAlone) {
  Rig rig({.limits = {.device_bytes = 4 * kMiB, .host_bytes = kMiB, .session_bytes = 64}});
  Ints values(700'001);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int32_t>(i);
  ASSERT_TRUE(Ok(Preload(rig, "w", values)));
  const Ints last(values.end() - 100'000, values.end());
  EXPECT_EQ(rig.Read(*rig.TakeSnapshot({"w", 4 * (values.size() - last.size())}).Get()), last);
  EXPECT_TRUE(Failed(Preload(rig, "again", values), StatusCode::kResourceExhausted));
}

}  // namespace
}  // namespace kernelserve::testing
