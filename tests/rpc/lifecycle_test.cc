// Callers that leave or stall, a device that fails, and a server that stops.
#include <grpcpp/create_channel.h>

#include <random>
#include <thread>

#include "standard/health.pb.h"
#include "tests/rpc/test_server.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;
using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

constexpr const char* kWatchPath = "/grpc.health.v1.Health/Watch";
constexpr const char* kKeep = "outputs { delivery: DELIVERY_RESIDENT }";

bool IsServing(TestServer& server) {
  HealthCheckResponse response;
  EXPECT_TRUE(Ok(server.Call(wire::kHealthCheckPath, HealthCheckRequest(), &response)));
  return response.status() == HealthCheckResponse::SERVING;
}

HealthCheckResponse::ServingStatus NextStatus(RawCall& watch) {
  HealthCheckResponse response;
  EXPECT_TRUE(watch.Read(response));
  return response.status();
}

bool HasRequests(TestServer& server, int running, int queued) {
  return Eventually([&] {
    const engine::Usage usage = server.rig.usage();
    return usage.running_requests == running && usage.queued_requests == queued;
  });
}

::testing::AssertionResult WasRefused(const Status& status) {
  if (status.reason() == ErrorReason::kNotRun) return Failed(status, kUnavailable);
  return ::testing::AssertionFailure() << status << " lacks the reason NOT_RUN";
}

bool HoldsNothing(TestServer& server) {
  return Eventually([&] {
    const engine::MemoryUsage memory = server.rig.usage().memory;
    return memory.device_bytes + memory.resident_bytes + memory.host_bytes == 0;
  });
}

// The device is held throughout, so any answer proves that no network thread waited for it.
TEST(Health, IsAnsweredWhileTheEngineIsSaturated) {
  TestServer server({.limits = {.queued_jobs = 20}, .streams = 1}, {.threads = 1});
  const auto held = server.rig.StartHeld();
  std::vector<std::unique_ptr<RawCall>> calls(20);
  const CallSettings other = {server.rig.store().OpenSession(0)->name};
  for (size_t i = 0; i < calls.size(); ++i) {
    calls[i] = server.Send(wire::kRunPath, IotaRequest(1000), i % 2 == 0 ? other : CallSettings());
  }
  ASSERT_TRUE(HasRequests(server, 1, 20));
  const Status refused = server.Call(wire::kRunPath, IotaRequest(1));
  EXPECT_TRUE(Failed(refused, kResourceExhausted));
  EXPECT_EQ(refused.retry_after_ms(), engine::kLeastRetryMs);
  EXPECT_EQ(refused.reason(), ErrorReason::kNotRun);
  EXPECT_TRUE(IsServing(server));
  EXPECT_EQ(server.Metric("kernelserve_queued_requests"), 20);
  EXPECT_TRUE(
      Failed(server.Call(wire::kHealthCheckPath, FromText<HealthCheckRequest>("service: 'x'")),
             kNotFound));
}

// Calls that come one at a time leave a single thread polling, which then runs the held request.
TEST(Health, IsAnsweredWhileNetworkThreadsRunRequests) {
  TestServer server({.streams = 3}, {.threads = 2});
  for (int i = 0; i < 40; ++i) ASSERT_TRUE(Ok(server.Call(wire::kRunPath, IotaRequest(1))));
  std::vector<std::unique_ptr<RawCall>> calls;
  for (int running = 1; running <= 3; ++running) {
    calls.push_back(server.Send(wire::kRunPath, IotaRequest(1, kHold)));
    ASSERT_TRUE(HasRequests(server, running, 0));
    EXPECT_TRUE(IsServing(server));
  }
  server.rig.ops.Open();
  for (const auto& call : calls) EXPECT_TRUE(Ok(call->Finish()));
}

TEST(Health, TurnsToNotServingOnADeviceFault) {
  TestServer server;
  const auto watch = server.Send(kWatchPath, HealthCheckRequest());
  EXPECT_EQ(NextStatus(*watch), HealthCheckResponse::SERVING);
  const auto faulting =
      IotaRequest(1, R"(attrs { key: "fail" value { string_value: "device_fault" } })");
  EXPECT_TRUE(Failed(server.Call(wire::kRunPath, faulting), kInternal, "device failed"));
  EXPECT_FALSE(IsServing(server));
  EXPECT_EQ(NextStatus(*watch), HealthCheckResponse::NOT_SERVING);
  EXPECT_TRUE(WasRefused(server.Call(wire::kRunPath, IotaRequest(1))));
  EXPECT_EQ(server.Metric("kernelserve_device_healthy"), 0);
}

TEST(Callers, WhoLeaveOrRunOutOfTimeLeaveTheQueue) {
  TestServer server({.streams = 1});
  auto running = server.Send(wire::kRunPath, IotaRequest(9, StrCat(kHold, kKeep)));
  ASSERT_TRUE(HasRequests(server, 1, 0));
  auto queued = server.Send(wire::kRunPath, IotaRequest(1));
  ASSERT_TRUE(HasRequests(server, 1, 1));
  queued.reset();
  running.reset();
  EXPECT_TRUE(Failed(server.Call(wire::kRunPath, IotaRequest(1), nullptr, {.timeout_seconds = 0.1}),
                     kDeadlineExceeded));
  ASSERT_TRUE(HasRequests(server, 1, 0));
  ASSERT_TRUE(Eventually([&] {
    return server.Metric(R"(kernelserve_requests_total{op="iota",rpc="Run",status="CANCELLED"})") >=
           2;
  }));
  server.rig.ops.Open();
  EXPECT_TRUE(HoldsNothing(server));
  EXPECT_EQ(server.rig.ops.started, 1);
}

TEST(Callers, WhoLeaveAStreamLeaveNoOutputsThatWereNeverSent) {
  TestServer server;
  auto stream = server.Open(wire::kRunStreamPath);
  stream->Write(IotaRequest(1, kHold));
  stream->Write(IotaRequest(1, kKeep));  // It finishes, but its answer waits behind the first.
  ASSERT_TRUE(Eventually([&] { return server.rig.usage().store.tensors == 1; }));
  stream.reset();
  EXPECT_TRUE(Eventually([&] { return server.rig.usage().store.tensors == 0; }));
}

TEST(Callers, WhoStallInAnUploadAreDroppedAndTheirMemoryComesBack) {
  TestServer server({}, {.stall_seconds = 0.2});
  const std::string handle = server.rig.Create(IntsSpec(kMiB))->handle;
  const auto upload = server.Open(wire::kWriteTensorPath);
  upload->Write(FromText<v1::WriteTensorRequest>(StrCat("handle: '", handle, "' data: 'abc'")));
  EXPECT_TRUE(Failed(upload->Finish(), kDeadlineExceeded, "no message came"));
  EXPECT_TRUE(Failed(server.rig.TakeSnapshot({handle}).status(), kFailedPrecondition));
  EXPECT_TRUE(Eventually([&] {
    server.rig.Advance(61);
    return server.rig.usage().memory.device_bytes == 0;
  }));
}

TEST(Callers, WhoStallInADownloadHoldLittleAndCannotBlockAChangeForever) {
  TestServer server({.limits = {.device_bytes = 256 * kMiB, .watchdog_seconds = 0}},
                    {.stall_seconds = 0.5});
  const std::string large = server.rig.Create({DType::kI32, {16 * kMiB}}, true)->handle;
  const auto download = server.Send(
      wire::kReadTensorPath, FromText<v1::ReadTensorRequest>(StrCat("handle: '", large, "'")));
  ASSERT_TRUE(Eventually([&] { return server.rig.usage().memory.pinned_pool_bytes > 0; }));
  auto change = server.rig.Start({Append(large, 1)});
  EXPECT_TRUE(Ok(change.status()));
  EXPECT_LE(server.rig.usage().memory.pinned_pool_bytes, 16 * kMiB);
  EXPECT_FALSE(download->Finish().ok());
}

TEST(Callers, WhoLeaveRepliesUnreadKeepNoOneElseOut) {
  TestServer server({.limits = {.device_bytes = 256 * kMiB}}, {.threads = 1, .stall_seconds = 600});
  // Without its probe, a client's window stays far smaller than these replies.
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  const auto slow = grpc::CreateCustomChannel(StrCat("127.0.0.1:", server.server->port()),
                                              grpc::InsecureChannelCredentials(), arguments);
  const std::string answered = R"(kernelserve_requests_total{op="iota",rpc="Run",status="OK"})";
  std::vector<std::unique_ptr<RawCall>> calls;
  while (calls.size() < 12) {  // More than the server listens for at once.
    calls.push_back(std::make_unique<RawCall>(slow, wire::kRunPath, CallSettings()));
    calls.back()->Write(IotaRequest(100'000));
    calls.back()->CloseWrites();
    ASSERT_TRUE(Eventually([&] { return server.Metric(answered) == calls.size(); }))
        << calls.size();
  }
  EXPECT_TRUE(Ok(server.Call(wire::kRunPath, IotaRequest(1))));
}

TEST(Callers, MayLeaveARunStreamIdle) {
  TestServer server({}, {.stall_seconds = 0.2});
  const auto stream = server.Open(wire::kRunStreamPath);
  // A silent unary call that started later is dropped, so the stall time has passed.
  EXPECT_TRUE(Failed(server.Open(wire::kRunPath)->Finish(), kDeadlineExceeded, "no message came"));
  v1::RunStreamResponse response;
  EXPECT_TRUE(stream->Write(IotaRequest(1)) && stream->Read(response));
}

void RaceCalls(TestServer& server, const std::string& session, uint32_t seed) {
  std::mt19937 random(seed);
  const std::string handle = server.rig.Put(Ints(100'000));
  const auto read =
      FromText<v1::ReadTensorRequest>(StrCat("handle: '", handle, "' chunk_bytes: 50000"));
  const auto write = FromText<v1::WriteTensorRequest>(
      StrCat("handle: '", server.rig.Create(IntsSpec(1))->handle, "' data: 'abc'"));
  const v1::RunRequest run = IotaRequest(10'000, random() % 2 == 0 ? kKeep : "");
  const std::array<std::pair<const char*, const Message*>, 4> kinds = {
      {{wire::kRunPath, &run},
       {wire::kRunStreamPath, &run},
       {wire::kReadTensorPath, &read},
       {wire::kWriteTensorPath, &write}}};
  for (int i = 0; i < 200; ++i) {
    const auto [path, request] = kinds[random() % kinds.size()];
    const double timeout = random() % 2 == 0 ? 60 : 1e-5 * static_cast<double>(random() % 300);
    const auto call = server.Send(path, *request, {session, timeout});
    if (random() % 2 == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
    } else if (const Status status = call->Finish(); timeout == 60) {
      EXPECT_TRUE(Ok(status)) << path;
    }
  }
}

TEST(Callers, RacingTheirAnswersLeakNothing) {
  TestServer server;
  const std::string session = server.rig.session = server.rig.store().OpenSession(0)->name;
  std::vector<std::jthread> clients(4);
  for (uint32_t seed = 0; seed < clients.size(); ++seed) {
    clients[seed] = std::jthread([&, seed] { RaceCalls(server, session, seed); });
  }
  clients.clear();
  EXPECT_TRUE(Ok(server.rig.store().CloseSession(session)));
  EXPECT_TRUE(HoldsNothing(server));
}

TEST(Shutdown, AnswersEveryAcceptedCallAndEndsIdleStreams) {
  TestServer server({.streams = 1});
  const auto idle = server.Open(wire::kRunStreamPath);
  const auto watch = server.Send(kWatchPath, HealthCheckRequest());
  EXPECT_EQ(NextStatus(*watch), HealthCheckResponse::SERVING);
  const auto running = server.Send(wire::kRunPath, IotaRequest(1, kHold));
  ASSERT_TRUE(HasRequests(server, 1, 0));
  const auto queued = server.Send(wire::kRunPath, IotaRequest(2));
  const auto busy = server.Open(wire::kRunStreamPath);
  busy->Write(IotaRequest(3));
  ASSERT_TRUE(HasRequests(server, 1, 2));

  const std::jthread stopper([&] { server.server->Shutdown(1000); });
  EXPECT_EQ(NextStatus(*watch), HealthCheckResponse::NOT_SERVING);
  EXPECT_TRUE(WasRefused(idle->Finish()));
  EXPECT_FALSE(IsServing(server));
  EXPECT_TRUE(Failed(server.Call(wire::kRunPath, IotaRequest(1)), kUnavailable, "shutting down"));
  server.rig.ops.Open();
  EXPECT_TRUE(Ok(running->Finish()));
  EXPECT_TRUE(Ok(queued->Finish()));
  v1::RunStreamResponse response;
  ASSERT_TRUE(busy->Read(response));
  EXPECT_EQ(response.payloads(0), AsBytes({0, 1, 2}));
  EXPECT_TRUE(Failed(busy->Finish(), kUnavailable));
}

TEST(Shutdown, AnswersWhatOutlastsTheGraceTime) {
  TestServer server({.streams = 1});
  const auto running = server.Send(wire::kRunPath, IotaRequest(1, kHold));
  ASSERT_TRUE(HasRequests(server, 1, 0));
  const auto queued = server.Send(wire::kRunPath, IotaRequest(1));
  ASSERT_TRUE(HasRequests(server, 1, 1));
  const std::jthread stopper([&] { server.server->Shutdown(0.05); });
  const Status cut_short = running->Finish();
  EXPECT_TRUE(Failed(cut_short, kUnavailable, "shutting down"));
  EXPECT_EQ(cut_short.reason(), ErrorReason::kNone);
  EXPECT_TRUE(WasRefused(queued->Finish()));
  server.rig.ops.Open();
}

v1::RunRequest CopyRequest(const std::string& handle) {
  return FromText<v1::RunRequest>(
      StrCat("steps { op: 'copy' inputs { key: 'x' value { handle: '", handle, "' } } }"));
}

TEST(Shutdown, WaitsForAResultThatDidNotFitItsReplyAndForNothingElse) {
  TestServer server;
  const CallSettings own = {server.rig.session = server.rig.store().OpenSession(0)->name};
  const std::string weights = server.rig.Put({1});
  const auto hold = server.Send(wire::kHoldSessionPath, v1::HoldSessionRequest(), own);
  v1::RunRequest request = IotaRequest(3, StrCat(kHold, "outputs { delivery: DELIVERY_AUTO }"));
  request.set_max_inline_bytes(1);
  const auto running = server.Send(wire::kRunPath, request, own);
  ASSERT_TRUE(HasRequests(server, 1, 0));
  const std::jthread stopper([&] { server.server->Shutdown(1000); });
  ASSERT_TRUE(Eventually([&] { return !IsServing(server); }));
  server.rig.ops.Open();
  v1::RunResponse response;
  ASSERT_TRUE(running->Read(response));
  ASSERT_TRUE(Ok(running->Finish()));
  const std::string result = response.steps(0).outputs(0).resident().handle();

  EXPECT_TRUE(WasRefused(server.Call(wire::kRunPath, IotaRequest(1), nullptr, own)));
  EXPECT_TRUE(WasRefused(server.Call(wire::kRunPath, CopyRequest(weights), nullptr, own)));
  EXPECT_TRUE(WasRefused(server.Call(wire::kOpenSessionPath, v1::OpenSessionRequest())));
  ASSERT_TRUE(Ok(server.Call(wire::kRunPath, CopyRequest(result), &response, own)));
  EXPECT_EQ(response.payloads(0), AsBytes({0, 1, 2}));
  v1::ReadTensorResponse chunk;
  const auto read = FromText<v1::ReadTensorRequest>(StrCat("handle: '", result, "'"));
  ASSERT_TRUE(Ok(server.Call(wire::kReadTensorPath, read, &chunk, own)));
  EXPECT_EQ(chunk.data(), AsBytes({0, 1, 2}));

  const auto release = FromText<v1::ReleaseTensorsRequest>(StrCat("handles: '", result, "'"));
  EXPECT_TRUE(Ok(server.Call(wire::kReleaseTensorsPath, release, nullptr, own)));
  EXPECT_TRUE(Failed(hold->Finish(), kUnavailable, "shutting down"));
}

TEST(Hold, KeepsASessionUntilItIsDroppedAndEndsWithIt) {
  TestServer server;
  const auto start = [&](const std::string& session) {
    auto hold = server.Send(wire::kHoldSessionPath, v1::HoldSessionRequest(), {session});
    v1::HoldSessionResponse heartbeat;
    hold->Read(heartbeat);
    return hold;
  };
  const std::string dropped = server.rig.store().OpenSession(10)->name;
  const std::string closed = server.rig.store().OpenSession(10)->name;
  auto first = start(dropped);
  const auto second = start(closed);
  server.rig.Advance(1e6);
  EXPECT_EQ(server.rig.usage().store.sessions, 2);

  first.reset();
  EXPECT_TRUE(Eventually([&] {
    server.rig.Advance(11);
    return server.rig.usage().store.sessions == 1;
  }));
  const Status expired = start(dropped)->Finish();
  EXPECT_TRUE(Failed(expired, kNotFound, "expired after 10 seconds"));
  EXPECT_EQ(expired.reason(), ErrorReason::kSessionLost);

  EXPECT_TRUE(Ok(server.rig.store().CloseSession(closed)));
  EXPECT_EQ(second->Finish().reason(), ErrorReason::kSessionLost);
  EXPECT_TRUE(Failed(start("")->Finish(), kInvalidArgument, "names no session"));
}

TEST(Callers, OnAStreamLearnEachErrorsReason) {
  TestServer server({.limits = {.request_seconds = 1}});
  const auto stream = server.Open(wire::kRunStreamPath);
  stream->Write(IotaRequest(1, R"(attrs { key: "seconds" value { float_value: 2 } })"));
  v1::RunStreamResponse response;
  ASSERT_TRUE(stream->Read(response));
  EXPECT_EQ(response.error().reason(), "NOT_RUN");
}

TEST(Callers, WhoMissAReplyReleaseItsOutputsByKey) {
  TestServer server;
  const std::string other = server.rig.Put({1});
  v1::RunRequest request = IotaRequest(1, kKeep);
  request.set_release_key("secret");
  ASSERT_TRUE(Ok(server.Call(wire::kRunPath, request)));
  ASSERT_TRUE(Ok(server.Call(
      wire::kCreateTensorPath,
      FromText<v1::CreateTensorRequest>("spec { dtype: I32 shape: 1 } release_key: 'secret'"))));
  EXPECT_EQ(server.rig.usage().store.tensors, 3);
  const auto release = FromText<v1::ReleaseTensorsRequest>("release_keys: ['secret', '', 'none']");
  EXPECT_TRUE(Ok(server.Call(wire::kReleaseTensorsPath, release)));
  // A request that its own release has overtaken keeps nothing.
  EXPECT_TRUE(Failed(server.Call(wire::kRunPath, request), kCancelled, "release_key"));
  EXPECT_EQ(server.rig.usage().store.tensors, 1);
  EXPECT_EQ(server.rig.Get(other), Ints{1});
}

TEST(Start, ASecondServerOnThePortIsRefused) {
  TestServer first;
  const rpc::RpcOptions second = {.listen = StrCat("127.0.0.1:", first.server->port())};
  EXPECT_TRUE(Failed(rpc::RpcServer::Start(first.rig.engine(), first.metrics, second).status(),
                     kUnavailable, "port is in use"));
  EXPECT_TRUE(IsServing(first));
}

TEST(Shutdown, CanBeAnnouncedWhileCallsAreStillServed) {
  TestServer server;
  server.server->AnnounceStop();
  EXPECT_FALSE(IsServing(server));
  EXPECT_TRUE(Ok(server.Call(wire::kRunPath, IotaRequest(1))));
}

}  // namespace
}  // namespace kernelserve::testing
