// Regions: POSIX objects, sealed memfds and the device's own memory.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <array>
#include <numeric>

#include "server/engine/store/random_name.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

using engine::RegionInfo;
using engine::RegionRequest;
using enum StatusCode;

Pending<RegionInfo> Register(Rig& rig, RegionRequest request, const engine::Caller& who) {
  return Pending<RegionInfo>([&](auto done) {
    return rig.engine().RegisterRegion(who, std::move(request), std::move(done));
  });
}

Status Register(Rig& rig, RegionRequest request) {
  return Register(rig, std::move(request), rig.caller()).status();
}

Pending<int64_t> Unregister(Rig& rig, const std::vector<std::string>& names) {
  return Pending<int64_t>([&](auto done) {
    return rig.engine().UnregisterRegions(rig.caller(), names, std::move(done));
  });
}

engine::Input At(uint64_t offset, int64_t size, const std::string& region = "r") {
  return engine::SharedTensor{IntsSpec(size), region, offset};
}

engine::Step Into(engine::Step step, engine::RegionRange range) {
  step.outputs.push_back({"out", engine::Delivery::kShared, std::move(range)});
  return step;
}

// A client's memory, in either kind of file.
class Object {
 public:
  Object(bool keyed, int64_t bytes, int seals = F_SEAL_SHRINK)
      : key_(keyed ? "/kernelserve-test-" + engine::RandomHex() : ""),
        file_(keyed ? shm_open(key_.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600)
                    : memfd_create("test", MFD_ALLOW_SEALING)) {
    EXPECT_EQ(ftruncate(fd(), bytes), 0);
    EXPECT_TRUE(keyed || fcntl(fd(), F_ADD_SEALS, seals) == 0);
  }
  ~Object() { shm_unlink(key_.c_str()); }

  int fd() const { return file_.get(); }

  RegionRequest Request(uint64_t offset, uint64_t bytes, const std::string& name = "r") const {
    if (key_.empty()) return {name, FileDescriptor(dup(fd())), offset, bytes};
    return {name, engine::PosixKey{key_}, offset, bytes};
  }

  void Write(int64_t offset, const Ints& values) const {
    EXPECT_EQ(pwrite(fd(), values.data(), 4 * values.size(), offset), 4 * std::ssize(values));
  }

  Ints Read(int64_t offset, int64_t size) const {
    Ints values(size);
    EXPECT_EQ(pread(fd(), values.data(), 4 * size, offset), 4 * size);
    return values;
  }

 private:
  std::string key_;
  FileDescriptor file_;
};

class SystemMemory : public ::testing::TestWithParam<bool> {
 protected:
  Rig rig_;
};

INSTANTIATE_TEST_SUITE_P(, SystemMemory, ::testing::Bool(),
                         [](const auto& kind) { return kind.param ? "Key" : "Memfd"; });

TEST_P(SystemMemory, ExpiresByItsOwnIdleTimeInTheDefaultSession) {
  const Object object(GetParam(), 64);
  ASSERT_TRUE(Ok(Register(rig_, object.Request(0, 64, "busy"))));
  ASSERT_TRUE(Ok(Register(rig_, object.Request(0, 64, "idle"))));
  const auto use = [&](const char* region) {
    return rig_.Run({Unary("copy", At(0, 1, region))}).status();
  };
  for (int i = 0; i < 3; ++i) {
    rig_.Advance(1000);
    EXPECT_TRUE(Ok(use("busy")));
  }
  EXPECT_TRUE(Failed(use("idle"), kNotFound, "expired after 1800 seconds"));
  ASSERT_TRUE(Ok(Register(rig_, object.Request(0, 64, "idle"))));
  ASSERT_TRUE(Ok(Unregister(rig_, {"idle"}).status()));
  EXPECT_TRUE(Failed(use("idle"), kNotFound, "not registered"));
}

TEST_P(SystemMemory, CarriesTensorsOfManyChunksAtOddOffsets) {
  Ints values(900'001);
  std::iota(values.begin(), values.end(), 5);
  const int64_t size = std::ssize(values);
  const Object object(GetParam(), 16 * kMiB);
  object.Write(5001 + 3, values);
  const Result<RegionInfo> info =
      Register(rig_, object.Request(5001, 12 * kMiB), rig_.caller()).Get();
  ASSERT_TRUE(Ok(info.status()));
  EXPECT_EQ(info->pinned, !GetParam());

  // An inline input shares the stream worker's chunks with those of the region.
  const auto result =
      rig_.Run({Into(Unary("copy", At(3, size)), {"r", 4 * kMiB}),
                Into({"mul", {{"x", At(3, size)}, {"w", engine::InlineInput{IntsSpec(size)}}}},
                     {"r", 8 * kMiB})},
               {Bytes(Ints(size, 2))});
  ASSERT_TRUE(Ok(result.status()));
  const auto& output = std::get<engine::SharedTensor>(result->steps[1].outputs.at(0).value);
  EXPECT_EQ(std::tie(output.spec, output.region, output.offset),
            std::tuple(IntsSpec(size), "r", uint64_t{8 * kMiB}));
  EXPECT_TRUE(object.Read(5001 + (4 * kMiB), size) == values);
  for (int32_t& value : values) value *= 4;
  values.push_back(0);  // The byte after the output is left alone.
  EXPECT_TRUE(object.Read(5001 + (8 * kMiB), size + 1) == values);
}

TEST_P(SystemMemory, RefusesWhatDoesNotFit) {
  const Object object(GetParam(), 4096);
  constexpr uint64_t kHuge = ~uint64_t{0};
  EXPECT_TRUE(Failed(Register(rig_, object.Request(1, 4096)), kOutOfRange, "has 4096 bytes"));
  EXPECT_TRUE(Failed(Register(rig_, object.Request(kHuge, 2)), kOutOfRange));
  EXPECT_TRUE(Failed(Register(rig_, object.Request(2, kHuge)), kOutOfRange));
  EXPECT_TRUE(Failed(Register(rig_, object.Request(0, 0)), kInvalidArgument, "one byte"));
  EXPECT_TRUE(Failed(Register(rig_, object.Request(0, 1, "")), kInvalidArgument, "name"));
  ASSERT_TRUE(Ok(Register(rig_, object.Request(0, 64))));
  ASSERT_TRUE(Ok(Register(rig_, object.Request(16, 64, "alias"))));
  EXPECT_TRUE(Failed(Register(rig_, object.Request(0, 64)), kAlreadyExists, "'r'"));

  const engine::Step copy = Unary("copy", At(16, 4));
  for (const auto& [step, text] : std::vector<std::pair<engine::Step, std::string>>{
           {Unary("copy", At(4, 16)), "pass the end of region 'r'"},
           {Unary("copy", At(kHuge - 3, 1)), "pass the end"},
           {Into(copy, {"r", 49}), "pass the end"},
           {Into(copy, {"r", 32, kHuge}), "pass the end"},
           {Into(copy, {"r", 32, 15}), "its range has 15"},
           {Into(copy, {"r", 31}), "overlaps"},
           {Into(copy, {"r", 1}), "overlaps"},
           {Into(copy, {"alias", 0}), "overlaps"},
           {{"append", {{"state", At(0, 1)}}}, "must be a resident tensor"}}) {
    EXPECT_TRUE(Failed(rig_.Run({step}).status(), kInvalidArgument, text));
  }
  EXPECT_TRUE(Failed(rig_.Run({Unary("copy", At(0, 1, "s"))}).status(), kNotFound, "region 's'"));
  EXPECT_TRUE(Ok(rig_.Run({Into(copy, {"r", 0}), Into(copy, {"r", 32, 16})}).status()));
}

TEST_P(SystemMemory, GetsNoStaleBytesFromAFailedRequest) {
  const Object object(GetParam(), 4096);
  object.Write(0, {1, -2, 3});
  ASSERT_TRUE(Ok(Register(rig_, object.Request(0, 4096))));
  const Status status =
      rig_.Run({Unary("check", At(0, 3)), Into(Unary("copy", From(0)), {"r", 256})}).status();
  EXPECT_TRUE(Failed(status, kInvalidArgument, "x[1] is -2"));
  EXPECT_EQ(object.Read(256, 3), Ints(3, 0));
}

TEST_P(SystemMemory, IsBoundAtEachCallOfAProgram) {
  Rig rig;
  const Object object(GetParam(), 4096);
  ASSERT_TRUE(Ok(Register(rig, object.Request(0, 4096))));
  const std::string program = rig.Store({Unary("check", Named("x")), Unary("copy", From(0))});
  const auto call = [&](uint64_t from, uint64_t to) {
    return rig.Call(
        {.call = engine::ProgramCall{
             program, {{"x", At(from, 1)}}, {{"out", engine::Delivery::kShared, {"r", to}}}}});
  };
  object.Write(0, {5, 6, -7});
  EXPECT_FALSE(call(0, 100)->replayed);
  EXPECT_TRUE(call(4, 104)->replayed);
  EXPECT_TRUE(Failed(call(8, 108).status(), kInvalidArgument, "x[0] is -7"));
  EXPECT_EQ(object.Read(100, 3), Ints({5, 6, 0}));
  EXPECT_TRUE(Failed(call(0, 4094).status(), kInvalidArgument, "pass the end of region"));
  EXPECT_TRUE(Failed(call(0, 2).status(), kInvalidArgument, "overlaps"));
}

TEST_P(SystemMemory, OutlivesItsUnregisteringWhileInUse) {
  const Object object(GetParam(), 4096);
  object.Write(0, {7, 8});
  ASSERT_TRUE(Ok(Register(rig_, object.Request(0, 4096))));
  auto running = rig_.StartHeld(Into(Unary("copy", At(0, 2)), {"r", 64}));
  auto unregistered = Unregister(rig_, {"r", "unknown"});
  auto late = rig_.Start({Into(Iota(2), {"r", 0})});
  EXPECT_FALSE(unregistered.ready());
  rig_.ops.Open();
  EXPECT_TRUE(Failed(unregistered.status(), kNotFound, "'unknown'"));
  EXPECT_TRUE(Ok(running.status()));
  EXPECT_TRUE(Failed(late.status(), kNotFound, "unregistered"));
  EXPECT_EQ(object.Read(0, 2), Ints({7, 8}));
  EXPECT_EQ(object.Read(64, 2), Ints({7, 8}));
}

TEST_P(SystemMemory, BelongsToItsSession) {
  const Object object(GetParam(), 4096);
  rig_.session = rig_.store().OpenSession(5)->name;
  ASSERT_TRUE(Ok(Register(rig_, object.Request(0, 4096))));
  engine::Caller remote = rig_.caller();
  remote.sharing = engine::Sharing::kNone;
  EXPECT_TRUE(Failed(rig_.Start({{Unary("copy", At(0, 1))}}, remote).status(), kPermissionDenied));
  EXPECT_TRUE(
      Failed(Register(rig_, object.Request(0, 1, "s"), remote).status(), kPermissionDenied));
  remote = {};
  rig_.session = "";
  EXPECT_TRUE(Failed(rig_.Run({Unary("copy", At(0, 1))}).status(), kNotFound));
  EXPECT_EQ(rig_.usage().store.regions, 1);
  rig_.Advance(6);
  EXPECT_EQ(rig_.usage().store.regions, 0);
  EXPECT_TRUE(Eventually([&] { return rig_.device->attachments == 0; }));
}

TEST(Keys, FailCleanlyWhenTheObjectShrinks) {
  Rig rig;
  const Object object(true, 8192);
  ASSERT_TRUE(Ok(Register(rig, object.Request(0, 8192))));
  auto running = rig.StartHeld(Into(Iota(4), {"r", 4096}));
  ASSERT_EQ(ftruncate(object.fd(), 100), 0);
  rig.ops.Open();
  EXPECT_TRUE(Failed(running.status(), kFailedPrecondition, "has shrunk"));
  EXPECT_TRUE(Failed(rig.Run({Unary("copy", At(0, 26))}).status(), kFailedPrecondition, "shrunk"));
  EXPECT_EQ(InlineInts(rig.Run({Unary("copy", At(0, 25))})), Ints(25, 0));
}

TEST(Keys, NameOnlyObjectsThatTheCallerMayHave) {
  Rig rig;
  for (const std::string& key : {std::string(), std::string("/a/b"), std::string("../x"),
                                 std::string("a\0b", 3), std::string(300, 'x')}) {
    EXPECT_TRUE(
        Failed(Register(rig, {"r", engine::PosixKey{key}, 0, 1}), kInvalidArgument, "POSIX"));
  }
  EXPECT_TRUE(Failed(Register(rig, {"r", engine::PosixKey{engine::RandomHex()}, 0, 1}), kNotFound));

  const Object object(true, 64);
  engine::Caller stranger = rig.caller();
  stranger.sharing = engine::Sharing::kProven;
  EXPECT_TRUE(Failed(Register(rig, object.Request(0, 64), stranger).status(), kPermissionDenied));
  EXPECT_TRUE(Ok(Register(rig, Object(false, 64).Request(0, 64, "memfd"), stranger).status()));
  ASSERT_TRUE(Ok(Register(rig, object.Request(0, 64))));
  rig.identity = "mallory";
  EXPECT_TRUE(Failed(Register(rig, object.Request(0, 64)), kPermissionDenied, "another identity"));
}

TEST(Keys, OfAnotherUserAreRefused) {
  Rig rig;
  const Object object(true, 64);
  if (fchown(object.fd(), geteuid() + 1, getegid()) != 0) GTEST_SKIP() << "needs root";
  EXPECT_TRUE(Failed(Register(rig, object.Request(0, 64)), kPermissionDenied, "another user"));
}

TEST(Memfds, MustBeSealedWritableAndWithinTheLimits) {
  Rig rig({.limits = {.shared_bytes = 8192, .session_regions = 2}});
  EXPECT_TRUE(Failed(Register(rig, Object(false, 64, F_SEAL_GROW).Request(0, 64)), kInvalidArgument,
                     "F_SEAL_SHRINK"));
  EXPECT_TRUE(Failed(Register(rig, Object(false, 64, F_SEAL_SHRINK | F_SEAL_WRITE).Request(0, 64)),
                     kInvalidArgument, "for writing"));
  const Object object(false, 8192);
  ASSERT_TRUE(Ok(Register(rig, object.Request(0, 8000))));
  EXPECT_TRUE(Failed(Register(rig, object.Request(0, 193, "s")), kResourceExhausted, "shared"));
  ASSERT_TRUE(Ok(Register(rig, object.Request(0, 100, "s"))));
  EXPECT_TRUE(Failed(Register(rig, object.Request(0, 1, "t")), kResourceExhausted, "2 regions"));
  ASSERT_TRUE(Ok(Unregister(rig, {"r", "s"}).status()));
  EXPECT_TRUE(Ok(Register(rig, object.Request(0, 8192))));
}

// Adds `where`, which only notes the addresses that it is given.
class DeviceMemory : public ::testing::Test {
 protected:
  void SetUp() override {
    const auto infer = [](const Problem& problem) { return Inferred{{problem.input(0)}}; };
    const auto describe = [](const Problem&, const ErrorWord&) { return "a bad index"; };
    const auto launch = [this](const LaunchArgs& args) {
      input_ = args.inputs[0];
      output_ = args.outputs[0];
      return Status();
    };
    Registry& registry = rig_.ops.registry();
    ASSERT_TRUE(Ok(registry.AddOp({"where",
                                   "",
                                   {{"x", {DType::kF32, DType::kI32}, ""}},
                                   {{"out", ""}},
                                   {},
                                   infer,
                                   describe,
                                   true})));
    ASSERT_TRUE(Ok(registry.AddKernel({.op = "where", .name = "where.fake", .plan = [=](auto&&...) {
                                         return Plan{.launch = launch};
                                       }})));
    handle_ = rig_.device->Export(std::as_writable_bytes(std::span(memory_)));
    ASSERT_TRUE(Ok(Register(rig_, {"r", engine::IpcHandle{handle_}, 256, 2048})));
  }

  // Whether the kernel got the input, and the output, where they lie.
  std::pair<bool, bool> InPlace(DType dtype, uint64_t from, uint64_t to,
                                std::vector<engine::Step> steps = {}) {
    steps.push_back(Into(Unary("where", engine::SharedTensor{{dtype, {4}}, "r", from}), {"r", to}));
    EXPECT_TRUE(Ok(rig_.Run(steps).status()));
    return {input_ == &memory_[64 + (from / 4)], output_ == &memory_[64 + (to / 4)]};
  }

  alignas(kAlignment) std::array<int32_t, 1024> memory_ = {};
  std::string handle_;
  void* input_ = nullptr;
  void* output_ = nullptr;
  Rig rig_;
};

TEST_F(DeviceMemory, IsUsedInPlaceWhereThatIsSafe) {
  EXPECT_EQ(InPlace(DType::kF32, 0, 512), std::pair(true, true));
  EXPECT_EQ(InPlace(DType::kF32, 4, 512), std::pair(false, true));
  EXPECT_EQ(InPlace(DType::kF32, 256, 528), std::pair(true, false));
  EXPECT_EQ(InPlace(DType::kI32, 0, 512), std::pair(false, false));
  EXPECT_EQ(InPlace(DType::kF32, 0, 512, {Iota(1), Unary("check", From(0))}),
            std::pair(true, false));
}

TEST_F(DeviceMemory, IsCopiedOtherwise) {
  memory_[65] = 41;
  ASSERT_TRUE(Ok(rig_.Run({Into(Unary("copy", At(4, 1)), {"r", 8})}).status()));
  EXPECT_EQ(memory_[66], 41);
}

TEST_F(DeviceMemory, EndsWithItsAllocation) {
  EXPECT_TRUE(Failed(Register(rig_, {"s", engine::IpcHandle{handle_}, 1, 4096}), kOutOfRange,
                     "allocation, which has 4096 bytes"));
  EXPECT_TRUE(Failed(Register(rig_, {"s", engine::IpcHandle{"junk"}, 0, 1}), kInvalidArgument));
  EXPECT_EQ(rig_.device->attachments, 1);
  ASSERT_TRUE(Ok(Unregister(rig_, {"r", "r"}).status()));
  EXPECT_EQ(rig_.device->attachments, 0);
}

TEST_F(DeviceMemory, IsNotForWhoeverGuessesItsHandle) {
  engine::Caller stranger = rig_.caller();
  stranger.sharing = engine::Sharing::kProven;
  EXPECT_TRUE(Failed(Register(rig_, {"s", engine::IpcHandle{handle_}, 0, 1}, stranger).status(),
                     kPermissionDenied));
  rig_.identity = "mallory";
  EXPECT_TRUE(Failed(Register(rig_, {"s", engine::IpcHandle{handle_}, 0, 1}), kPermissionDenied));
}

}  // namespace
}  // namespace kernelserve::testing
