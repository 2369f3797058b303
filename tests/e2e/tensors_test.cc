// Resident tensors, sessions, and transfers up to gigabytes.
#include <sys/resource.h>

#include <iostream>
#include <thread>

#include "tests/e2e/fixture.h"

namespace kernelserve::test {
namespace {

using enum DType;
using Tensors = EndToEnd;
using Large = EndToEnd;

constexpr int64_t kMiB = 1 << 20;
constexpr StatusCode kNotFound = StatusCode::kNotFound;

TEST_F(Tensors, RoundTripAtEveryKindOfSize) {
  const Client on_channels = Connect(server(), {.links = false});
  for (const int64_t bytes : Shape{0, 1, kMiB - 1, kMiB, kMiB + 1, 8 * kMiB + 1, 33'000'000}) {
    const Tensor tensor = Noise(bytes);
    for (const Client* caller : {&client(), &on_channels}) {
      EXPECT_TRUE(SameTensor(Must(caller->Get(Must(caller->Put(tensor)))), tensor));
    }
  }
}

TEST_F(Tensors, RoundTripOnMoreConnectionsThanThereAreLinks) {
  const Client wide = Connect(server(), {.connections = 40});
  const Tensor tensor = Noise(160 * kMiB);
  EXPECT_TRUE(SameTensor(Must(wide.Get(Must(wide.Put(tensor.view())))), tensor));
}

TEST_F(Tensors, RoundTripInTheCallersMemoryOverManyConnections) {
  const Client wide = Connect(server(), {.connections = 8});
  const Tensor tensor = Noise(33 * kMiB + 5);
  const ResidentTensor resident = Must(wide.Put(tensor.view()));
  std::vector<std::byte> copy(tensor.bytes());
  ASSERT_TRUE(IsOk(wide.GetInto(resident, copy)));
  EXPECT_EQ(std::memcmp(copy.data(), tensor.data(), copy.size()), 0);
  EXPECT_TRUE(IsInvalid(wide.GetInto(resident, std::span(copy).first(3)), {"destination has 3"}));
}

TEST_F(Tensors, RunHidesTheChunksOf33MB) {
  const Tensor x = Normal(kF32, {8250, 1000});
  const RunResult result = RunChecked(Add(x, x), 256);
  EXPECT_EQ(result.transfer.upload_bytes, 33'000'000);  // Once, though it is named twice.
  EXPECT_EQ(result.transfer.download_bytes, 33'000'000);
  // A request that fails after its upload leaves nothing behind either.
  EXPECT_TRUE(IsInvalid(client().Run(Add(x, Floats({2}, {1, 2}))), {"[8250,1000]"}));
}

TEST_F(Tensors, DeadlinesMayStrikeAtAnyPointOfATransfer) {
  const Tensor x = Normal(kF32, {2'200'000});
  const Step step = Add(x.view(), Floats({}, {0}));
  for (const bool links : {true, false}) {
    const Client hurried = Connect(server(), {.inline_bytes = 1, .links = links});
    const Seconds whole(Must(hurried.Run(step)).transfer.total_us / 1e6);
    for (int part = 0; part < 30; ++part) {
      const Result<RunResult> result = hurried.Run(step, {.timeout = whole * part / 30});
      EXPECT_TRUE(result.ok() ? SameTensor(result->output(), x)
                              : Fails(result, StatusCode::kDeadlineExceeded));
    }
    EXPECT_TRUE(Works(hurried));
  }
}

TEST_F(Tensors, LastAsLongAsTheirLastCopy) {
  Step step = Add(Must(client().Put(Floats({2}, {1, 2}))), Must(client().Zeros({kF32, {2}})));
  step.keep = true;
  const ResidentTensor sum = Must(client().Run(step)).kept();
  EXPECT_EQ(Must(client().ListTensors()).size(), 3);
  step.inputs.clear();
  const std::vector<client::TensorInfo> left = Must(client().ListTensors());
  ASSERT_EQ(left.size(), 1);
  EXPECT_EQ(left[0].handle, sum.handle());
  EXPECT_THAT(Must(client().Run(Add(sum, sum))).output().ToFloats(), ElementsAre(2, 4));
}

TEST_F(Tensors, AreStaleOnceReleased) {
  const ResidentTensor tensor = Must(client().Put(Floats({1}, {1})));
  ASSERT_TRUE(IsOk(tensor.Release()));
  EXPECT_TRUE(Fails(client().Run(Add(tensor, tensor)), kNotFound, {tensor.handle()}));
  EXPECT_TRUE(Fails(client().Get(tensor), kNotFound));
  EXPECT_TRUE(Fails(client().Attach(tensor.handle()), kNotFound));
  EXPECT_TRUE(Fails(tensor.Release(), kNotFound));
}

TEST_F(Tensors, BelongToTheirSession) {
  auto owner = std::make_unique<Client>(Connect(server()));
  const ResidentTensor tensor = Must(owner->Put(Floats({1}, {5})));
  EXPECT_TRUE(Fails(client().Get(tensor), kNotFound));
  EXPECT_TRUE(Fails(client().Run(Add(tensor, tensor)), kNotFound));

  const Client guest = Connect(server(), {.session = owner->session()});
  EXPECT_THAT(Must(guest.Get(Must(guest.Attach(tensor.handle())))).ToFloats(), ElementsAre(5));
  EXPECT_TRUE(IsOk(owner->Get(tensor))) << "an attached tensor released itself";
  owner.reset();
  EXPECT_EQ(UsageOf(server()).tensors, 0);
  EXPECT_TRUE(Fails(guest.Get(tensor), kNotFound, {"session"}));
}

TEST_F(Tensors, OutliveTheirClientWhenDetachedInTheDefaultSession) {
  std::string handle;
  {
    const Client first = Connect(server(), {.session = client::kDefaultSession});
    const ResidentTensor tensor = Must(first.Put(Floats({1}, {6})));
    tensor.Detach();
    handle = tensor.handle();
  }
  const Client second = Connect(server(), {.session = client::kDefaultSession});
  const ResidentTensor tensor = Must(second.Attach(handle));
  EXPECT_THAT(Must(second.Get(tensor)).ToFloats(), ElementsAre(6));
  EXPECT_TRUE(IsOk(tensor.Release()));
}

TEST_F(Tensors, SurviveAnIdleClient) {
  const Client idle = Connect(server(), {.session_idle = Seconds(1)});
  const ResidentTensor tensor = Must(idle.Put(Floats({1}, {7})));
  std::this_thread::sleep_for(Seconds(2.2));
  EXPECT_TRUE(IsOk(idle.Get(tensor)));
}

double GigabytesPerSecond(int64_t bytes, double us) {
  return static_cast<double>(bytes) / us / 1e3;
}

TEST_F(Large, RoundTrips3GiB) {
  if (!LargeTierIsOn()) GTEST_SKIP() << "set KERNELSERVE_TEST_LARGE=1";
  const auto now = [] { return std::chrono::steady_clock::now(); };
  const Tensor tensor = Noise(3072 * kMiB);
  const auto start = now();
  const ResidentTensor resident = Must(client().Put(tensor));
  const auto middle = now();
  const Tensor back = Must(client().Get(resident));
  const auto end = now();
  EXPECT_TRUE(SameTensor(back, tensor));

  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::cout << "  up " << GigabytesPerSecond(3072 * kMiB, Seconds(middle - start).count() * 1e6)
            << " GB/s, down "
            << GigabytesPerSecond(3072 * kMiB, Seconds(end - middle).count() * 1e6)
            << " GB/s; the client's peak is " << usage.ru_maxrss / 1024
            << " MiB for 6144 MiB of tensors\n";
}

TEST_F(Large, TriMulWith3GiBInAndOut) {
  if (!LargeTierIsOn()) GTEST_SKIP() << "set KERNELSERVE_TEST_LARGE=1";
  if (!on_gpu()) GTEST_SKIP() << "needs a GPU";
  const RunResult result = RunChecked(TriMul(kF32, 1024, 768, 128), 32);
  const client::Transfer& transfer = result.transfer;
  EXPECT_EQ(transfer.download_bytes, 3072 * kMiB);
  std::cout << "  " << result.kernel() << " " << result.timing.kernel_us / 1e3 << " ms, up "
            << GigabytesPerSecond(transfer.upload_bytes, transfer.upload_us) << " GB/s, down "
            << GigabytesPerSecond(transfer.download_bytes, transfer.download_us)
            << " GB/s, whole call " << transfer.total_us / 1e3 << " ms\n";
}

}  // namespace
}  // namespace kernelserve::test
