// Stored programs and loops, over a real connection.
#include "tests/rpc/test_server.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;

// out = 2 * x, or an error if that is negative. Each call then counts itself in `state`'s version.
std::string StoreDoubling(TestServer& server, const std::string& state, int64_t size = 1) {
  auto request = FromText<v1::CreateProgramRequest>(StrCat(R"(
      steps {
        op: "mul"
        inputs { key: "x" value { program_input: "x" } }
        inputs { key: "w" value { tensor { spec { dtype: I32 shape: )",
                                                           size, R"( } } } }
      }
      steps { op: "check" label: "sign" inputs { key: "x" value { from_step { step: 0 } } } }
      steps { op: "append" inputs { key: "state" value { handle: ")",
                                                           state, R"(" } } }
      outputs { name: "out" from_step { step: 1 } }
      release_key: "key")"));
  request.add_payloads(AsBytes(Ints(size, 1)));
  v1::CreateProgramResponse response;
  EXPECT_TRUE(Ok(server.Call(wire::kCreateProgramPath, request, &response)));
  EXPECT_EQ(response.program().inputs(0).name(), "x");
  return response.program().handle();
}

v1::RunRequest CallRequest(const std::string& program, const Ints& x, uint64_t rounds = 0) {
  v1::RunRequest request;
  v1::ProgramCall& call = *request.mutable_call();
  call.set_program(program);
  ParseText(StrCat("tensor { spec { dtype: I32 shape: ", x.size(), " } }"),
            (*call.mutable_inputs())["x"]);
  request.add_payloads(AsBytes(x));
  if (rounds > 0) {
    ParseText(StrCat("rounds: ", rounds, " carry { key: 'x' value: 'out' }"), *call.mutable_loop());
  }
  return request;
}

uint64_t VersionOf(TestServer& server, const std::string& tensor) {
  return server.rig.store().List(*server.rig.caller().session, {&tensor, 1})->at(0).version;
}

uint64_t ReadRounds(RawCall& call, bool half_closed = true) {
  uint64_t rounds = 0;
  for (v1::RunResponse response; call.Read(response);) {
    if (response.ByteSizeLong() > 0) {
      ++rounds;
    } else if (!half_closed) {
      call.CloseWrites();
    }
  }
  return rounds;
}

TEST(ProgramMethods, StoreCallListAndRelease) {
  TestServer server;
  const std::string program = StoreDoubling(server, server.rig.Put({0}));
  v1::RunResponse response;
  for (const int32_t x : {1, 2, 3}) {
    ASSERT_TRUE(Ok(server.Call(wire::kRunPath, CallRequest(program, {x}), &response)));
    EXPECT_EQ(response.payloads(response.outputs(0).tensor().payload()), AsBytes({2 * x}));
    EXPECT_EQ(response.replayed(), x > 1);
    EXPECT_TRUE(response.steps().empty());
  }
  v1::RunRequest listing = CallRequest(program, {1});
  listing.mutable_call()->set_list_steps(true);
  v1::RunStreamResponse streamed;
  EXPECT_TRUE(Ok(server.Call(wire::kRunStreamPath, listing, &streamed)));
  EXPECT_EQ(streamed.result().steps(1).label(), "sign");
  EXPECT_EQ(streamed.result().steps(1).kernel(), "check.fake");
  EXPECT_EQ(server.Metric(R"(kernelserve_program_runs_total{launch="graph"})"), 3);
  EXPECT_EQ(server.Metric(R"(kernelserve_steps_total{kernel="program",op="program"})"), 12);
  EXPECT_GT(server.Metric("kernelserve_device_graph_bytes"), 0);

  const std::string handles = StrCat("handles: '", program, "'");
  v1::ListProgramsResponse listed;
  EXPECT_TRUE(Ok(
      server.Call(wire::kListProgramsPath, FromText<v1::ListProgramsRequest>(handles), &listed)));
  EXPECT_EQ(listed.programs(0).steps(), 3U);
  EXPECT_TRUE(Ok(server.Call(wire::kListProgramsPath, v1::ListProgramsRequest(), &listed)));
  EXPECT_TRUE(listed.programs().empty());  // Strangers share this session.
  EXPECT_TRUE(
      Ok(server.Call(wire::kReleaseProgramsPath, FromText<v1::ReleaseProgramsRequest>(handles))));
  EXPECT_EQ(ErrorReasonName(server.Call(wire::kRunPath, listing).reason()), "PROGRAM_LOST");

  StoreDoubling(server, server.rig.Put({0}));
  EXPECT_EQ(server.Metric("kernelserve_programs"), 1);
  EXPECT_TRUE(Ok(server.Call(wire::kReleaseTensorsPath,
                             FromText<v1::ReleaseTensorsRequest>("release_keys: 'key'"))));
  EXPECT_EQ(server.Metric("kernelserve_programs"), 0);
}

TEST(ProgramMethods, TakeStepsBeyondTheUsualLimitOnFields) {
  TestServer server;
  v1::Step step = IotaRequest(1).steps(0);
  step.set_label(std::string(128, 'a'));
  v1::CreateProgramRequest request;
  for (int i = 0; i < 30'000; ++i) *request.add_steps() = step;
  ASSERT_GT(request.ByteSizeLong(), size_t{4} << 20);
  EXPECT_TRUE(Ok(server.Call(wire::kCreateProgramPath, request)));
}

TEST(RunLoop, StreamsEachRoundAndThenTheError) {
  TestServer server;
  const std::string state = server.rig.Put({0});
  const std::string program = StoreDoubling(server, state);
  const auto call = server.Send(wire::kRunLoopPath, CallRequest(program, {1}, 100));
  v1::RunResponse response;
  for (uint64_t round = 0; round < 30; ++round) {
    ASSERT_TRUE(call->Read(response));
    EXPECT_EQ(response.round(), round);
    EXPECT_EQ(response.payloads(0), AsBytes({2 << round}));
  }
  EXPECT_EQ(ReadRounds(*call), 0U);
  EXPECT_TRUE(Failed(call->Finish(), kInvalidArgument, "round 30: step 1 'sign'"));
  EXPECT_EQ(VersionOf(server, state), 30U);
  EXPECT_EQ(server.Metric("kernelserve_loop_rounds_total"), 30);

  EXPECT_EQ(ReadRounds(*server.Send(wire::kRunLoopPath, CallRequest(program, {0}, 300))), 300U);
  EXPECT_TRUE(Failed(server.Call(wire::kRunPath, CallRequest(program, {0}, 1)), kInvalidArgument,
                     "only RunLoop"));
  EXPECT_TRUE(Failed(server.Call(wire::kRunLoopPath, CallRequest(program, {0})), kInvalidArgument,
                     "needs a call that has a loop"));
}

TEST(RunLoop, StopsAtASecondMessageAndReportsEveryRound) {
  TestServer server;
  const std::string state = server.rig.Put({0});
  const auto call = server.Open(wire::kRunLoopPath);
  call->Write(CallRequest(StoreDoubling(server, state), {0}, UINT64_MAX));
  v1::RunResponse first;
  ASSERT_TRUE(call->Read(first));
  call->Write(v1::RunRequest());
  const uint64_t rounds = 1 + ReadRounds(*call, false);
  EXPECT_TRUE(Ok(call->Finish()));
  EXPECT_EQ(VersionOf(server, state), rounds);
}

TEST(RunLoop, AsksForAHalfCloseButEndsWithoutOne) {
  TestServer server({}, {.stall_seconds = 0.2});
  const auto call = server.Open(wire::kRunLoopPath);
  call->Write(CallRequest("gone", {0}, 1));
  v1::RunResponse over;
  ASSERT_TRUE(call->Read(over));
  EXPECT_EQ(over.ByteSizeLong(), 0U);
  EXPECT_EQ(ErrorReasonName(call->Finish().reason()), "PROGRAM_LOST");
}

TEST(RunLoop, WaitsForASlowReaderAndEndsWhenItLeaves) {
  TestServer server({.streams = 1});
  const std::string state = server.rig.Put({0});
  const std::string program = StoreDoubling(server, state, kMiB / 4);
  auto call = server.Send(wire::kRunLoopPath, CallRequest(program, Ints(kMiB / 4), UINT64_MAX));
  ASSERT_TRUE(Eventually([&] { return VersionOf(server, state) >= 16; }));
  for (int i = 0; i < 200; ++i) EXPECT_TRUE(Ok(server.rig.Run({Iota(1)}).status()));
  EXPECT_LT(VersionOf(server, state), 64U);
  v1::RunResponse response;
  for (int i = 0; i < 64; ++i) ASSERT_TRUE(call->Read(response));
  call.reset();
  EXPECT_TRUE(Eventually([&] { return server.rig.usage().memory.host_bytes == 0; }));
}

TEST(RunLoop, KeepsItsDeadlineAndIsNeverSaidNotToHaveRun) {
  TestServer server;
  const auto request = CallRequest(StoreDoubling(server, server.rig.Put({0})), {0}, UINT64_MAX);
  EXPECT_TRUE(Failed(server.Call(wire::kRunLoopPath, request, nullptr, {.timeout_seconds = 0.2}),
                     kDeadlineExceeded));
  EXPECT_TRUE(Eventually([&] { return server.rig.usage().memory.host_bytes == 0; }));

  const auto call = server.Send(wire::kRunLoopPath, request);
  v1::RunResponse first;
  ASSERT_TRUE(call->Read(first));
  server.rig.engine().StopAdmitting();
  const Status status = call->Finish();
  EXPECT_TRUE(Failed(status, kUnavailable));
  EXPECT_EQ(status.reason(), ErrorReason::kNone);
}

}  // namespace
}  // namespace kernelserve::testing
