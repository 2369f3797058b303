// Servers that start, stop and freeze. Each test has its own server.
#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "tests/e2e/fixture.h"

namespace kernelserve::test {
namespace {

using enum DType;

constexpr StatusCode kUnavailable = StatusCode::kUnavailable;
constexpr StatusCode kLate = StatusCode::kDeadlineExceeded;

TEST(Lifecycle, AClientOutlivesARestart) {
  const auto first = StartServer({}, TestDevice());
  const Client client = Connect(*first);
  const Tensor large = Noise(9'000'000);
  const ResidentTensor stale = Must(client.Put(large));
  ASSERT_TRUE(IsOk(first->Kill()));
  EXPECT_TRUE(Fails(client.CheckHealth(), kUnavailable, {first->address()}));
  EXPECT_TRUE(
      Fails(Client::Connect(first->address()), kUnavailable, {first->address(), "refused"}));

  const auto second = StartServer({"--listen", first->address()}, TestDevice());
  // The first call finds the session gone, and the second finds the tensor gone.
  for (int call = 0; call < 2; ++call) {
    EXPECT_TRUE(Fails(client.Run(Add(stale, stale)), StatusCode::kNotFound, {"restart"}));
  }
  EXPECT_TRUE(Works(client));
  EXPECT_TRUE(SameTensor(Must(client.Get(Must(client.Put(large)))), large));
}

TEST(Lifecycle, LimitsComeFromTheFlags) {
  const auto server = StartServer({"--device-bytes=1g", "--session-bytes=8MiB"}, TestDevice());
  const Client client = Connect(*server);
  EXPECT_EQ(Must(client.GetServerInfo()).limits.device_bytes, 1 << 30);
  const ResidentTensor held = Must(client.Zeros({kU8, {5 << 20}}));
  EXPECT_TRUE(Fails(client.Put(Noise(5 << 20)), StatusCode::kResourceExhausted, {"session"}));
  EXPECT_TRUE(IsOk(held.Release()));
  EXPECT_TRUE(IsOk(client.Put(Noise(5 << 20))));
}

TEST(Lifecycle, NoCallWaitsForEverOnAFrozenServer) {
  const auto server = StartServer({}, TestDevice());
  for (const bool links : {true, false}) {
    const Client client = Connect(*server, {.stall_timeout = Seconds(1), .links = links});
    const ResidentTensor tensor = Must(client.Put(Floats({1}, {1})));
    server->Freeze();
    EXPECT_TRUE(Fails(client.Run(Add(tensor, tensor), {.timeout = Seconds(0.1)}), kLate));
    EXPECT_TRUE(Fails(client.Get(tensor), kLate, {"no progress"}));
    EXPECT_TRUE(
        Fails(Client::Connect(server->address(), {.connect_timeout = Seconds(0.1), .links = links}),
              kUnavailable, {"no answer within 0.1 s"}));
    server->Resume();
    EXPECT_TRUE(Works(client));
  }
}

TEST(Lifecycle, SigtermUnderLoadAnswersAcceptedCalls) {
  // An exit that waited for the idle stream would outlast Child::Wait.
  const auto server = StartServer({"--shutdown-seconds=200"}, TestDevice());
  const Client client = Connect(*server);
  const client::RunStream idle = Must(client.OpenRunStream());

  const Tensor x = Normal(kF32, {256, 256});
  const Step step = {.op = "gemm", .inputs = {{"a", x}, {"b", x}}};
  auto slow = std::async(std::launch::async, [&] { return client.Run(std::vector(500, step)); });
  ASSERT_TRUE(Eventually([&] {
    return UsageOf(*server).running_requests > 0 ||
           slow.wait_for(Seconds(0)) == std::future_status::ready;
  }));
  std::vector<std::jthread> load;
  load.reserve(4);
  std::atomic<int> answered = 0;
  for (int i = 0; i < 4; ++i) {
    load.emplace_back([&] {
      const Step add = Add(x, Floats({}, {0}));
      Result<RunResult> result = client.Run(add);
      for (; result.ok(); result = client.Run(add), ++answered) {
        EXPECT_TRUE(SameTensor(result->output(), x));
      }
      EXPECT_TRUE(Fails(result, kUnavailable));
    });
  }
  EXPECT_TRUE(Eventually([&] { return answered >= 8; }));
  server->supervisor().Signal(SIGTERM);
  EXPECT_TRUE(MatchesReference(step, Must(slow.get()).steps.back().outputs, 8));
  EXPECT_TRUE(IsOk(server->supervisor().Wait()));
}

}  // namespace
}  // namespace kernelserve::test
