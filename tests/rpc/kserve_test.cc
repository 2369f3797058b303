// The KServe service's handlers. tests/kserve has the stock clients.
#include "inference/inference.pb.h"
#include "tests/rpc/test_server.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;
using inference::ModelInferRequest;
using inference::ModelInferResponse;

constexpr const char* kX = "inputs { name: 'x' datatype: 'INT32' shape: 1 ";
constexpr const char* kFour = "raw_input_contents: 'four' ";

std::string Path(const char* method) { return StrCat("/inference.GRPCInferenceService/", method); }

std::string Parameter(const char* name, const std::string& value) {
  return StrCat("parameters { key: '", name, "' value { ", value, " } } ");
}

std::string Text(const char* name, const std::string& text) {
  return Parameter(name, StrCat("string_param: '", text, "'"));
}

ModelInferRequest Request(const char* model, const std::string& fields) {
  return FromText<ModelInferRequest>(StrCat("model_name: '", model, "' ", fields));
}

class KServe : public ::testing::Test {
 protected:
  template <typename Response>
  Response Ask(const char* method, const Message& request) {
    Response response;
    EXPECT_TRUE(Ok(server.Call(Path(method), request, &response)));
    return response;
  }

  ModelInferResponse Infer(const char* model, const std::string& fields) {
    return Ask<ModelInferResponse>("ModelInfer", Request(model, fields));
  }

  bool IsReady(const char* name) {
    const auto request = FromText<inference::ModelRequest>(StrCat("name: '", name, "'"));
    return Ask<inference::ModelReadyResponse>("ModelReady", request).ready();
  }

  TestServer server{{.streams = 2}};
};

TEST_F(KServe, TakesRawBytesOrNumbersAndAnswersRaw) {
  const Ints many(100'000, 5);
  ModelInferRequest request = Request("copy", R"(id: 'mine' outputs { name: 'negated' }
      outputs { name: 'out' } inputs { name: 'x' datatype: 'INT32' shape: [2, 50000] })");
  request.add_raw_input_contents(AsBytes(many));
  const auto response = Ask<ModelInferResponse>("ModelInfer", request);
  EXPECT_EQ(response.id(), "mine");
  EXPECT_EQ(response.parameters().at("kernel").string_param(), "copy.fake");
  EXPECT_EQ(response.outputs().at(0).SerializeAsString(),
            FromText<inference::InferTensor>("name: 'negated' datatype: 'INT32' shape: [2, 50000]")
                .SerializeAsString());
  EXPECT_TRUE(response.raw_output_contents().at(0) == AsBytes(Ints(many.size(), -5)));
  EXPECT_TRUE(response.raw_output_contents().at(1) == AsBytes(many));

  const auto plain = Infer("copy", StrCat(kX, "contents { int_contents: -7 } }"));
  ASSERT_EQ(plain.raw_output_contents_size(), 1);
  EXPECT_EQ(plain.raw_output_contents(0), AsBytes({-7}));
  EXPECT_EQ(Infer("iota", Text("n", "0")).raw_output_contents().at(0), "");
}

TEST_F(KServe, NamesTheCauseOfBadInput) {
  struct Case {
    std::string fields;
    StatusCode code;
    const char* cause;
  };
  const std::string x = StrCat(kX, "} ", kFour);
  const std::string shared = Text("shared_memory_region", "r");
  const std::string named = "inputs { name: 'x' datatype: ";
  for (const Case& bad : std::vector<Case>{
           {x + "model_version: '2'", kNotFound, "only version 1"},
           {StrCat(x, "id: '", std::string(1025, 'i'), "'"), kInvalidArgument, "id has 1025"},
           {"", kInvalidArgument, "'x'"},
           {x + x, kInvalidArgument, "given twice"},
           {x + Text("resident.x", "h"), kInvalidArgument, "given twice"},
           {x + kFour, kInvalidArgument, "1 inputs outside shared memory, but 2 raw"},
           {StrCat(kX, "} raw_input_contents: 'odd'"), kInvalidArgument, "takes 4 bytes"},
           {StrCat(kX, "contents { int_contents: 1 } }", kFour), kInvalidArgument, "has contents"},
           {StrCat(kX, "contents { fp32_contents: 1 } }"), kInvalidArgument, "have 0 of that"},
           {StrCat(kX, "shape: -1 }"), kInvalidArgument, "input 'x'"},
           {StrCat(kX, "shape: [4294967296, 4294967296] }"), kInvalidArgument, "input 'x'"},
           {named + "'BYTES' }", kInvalidArgument, "expected one of UINT8"},
           {named + "'FP16' }", kInvalidArgument, "only in raw_input_contents"},
           {named + "'UINT8' contents { uint_contents: 256 } }", kInvalidArgument, "not a UINT8"},
           {StrCat(kX, shared, "}"), kPermissionDenied, "Unix socket"},
           {StrCat(x, "outputs { name: 'out' ", shared, "}"), kPermissionDenied, "Unix socket"},
           {StrCat(x, "outputs { ", Text("classification", "3"), "}"), kInvalidArgument, "classif"},
           {x + "outputs { name: 'other' }", kInvalidArgument, "'other'"},
           {x + Text("keep.other", "true"), kInvalidArgument, "'other'"},
           {x + Text("keep.out", "maybe"), kInvalidArgument, "true or false"},
           {x + Text("release.x", "true"), kInvalidArgument, "not a resident input"},
           {x + Text("colour", "red"), kInvalidArgument, "'colour'"},
           {x + Parameter("hold", ""), kInvalidArgument, "no value"},
           {x + Text("timeout", "-1"), kInvalidArgument, "negative"},
           {x + Text("kernel", "fast"), kInvalidArgument, "'fast'"},
           {Text("resident.y", "h"), kInvalidArgument, "no such input"},
           {Text("resident.x", "h"), kNotFound, "'h' was not found"},
           {Text("resident_prefix", "p"), kNotFound, "named 'p.'"}}) {
    const Status status = server.Call(Path("ModelInfer"), Request("copy", bad.fields));
    EXPECT_TRUE(Failed(status, bad.code, bad.cause)) << bad.fields;
  }
  EXPECT_TRUE(Failed(server.Call(Path("ModelInfer"), Request("copy_f16", x)), kNotFound, "iota"));
  EXPECT_EQ(Infer("copy", x + Text("priority", "1") + Text("triton_any", "1")).outputs_size(), 1);
}

TEST_F(KServe, KeepsChangesAndReleasesTensorsInTheCallersSession) {
  const auto kept = Infer("iota", Text("n", "3") + Parameter("keep.out", "bool_param: true"));
  EXPECT_EQ(kept.outputs_size(), 0);
  const std::string handle = kept.parameters().at("resident.out").string_param();
  Infer("append", Text("resident.state", handle) + Parameter("digit", "uint64_param: 7"));
  const std::string last_use = Text("resident.x", handle) + Text("release.x", "true");
  EXPECT_TRUE(Failed(server.Call(Path("ModelInfer"), Request("copy", last_use), nullptr,
                                 {server.rig.store().OpenSession(0)->name}),
                     kNotFound, "another session"));
  const auto failing = Request("copy", last_use + Text("fail", "launch_fails"));
  EXPECT_TRUE(Failed(server.Call(Path("ModelInfer"), failing), kInternal));
  EXPECT_EQ(Infer("copy", last_use).raw_output_contents().at(0), AsBytes({7, 17, 27}));
  EXPECT_EQ(server.rig.usage().store.tensors, 0);
}

TEST_F(KServe, AStreamAnswersInOrderSurvivesErrorsAndIsCounted) {
  const auto stream = server.Open(Path("ModelStreamInfer"));
  stream->Write(Request("iota", "id: 'slow' " + Text("hold", "true") + Text("n", "2")));
  stream->Write(Request("iota", "id: 'bad' " + Text("n", "many")));
  stream->WriteBytes("\x3a\x7f");  // Raw contents that are cut short.
  stream->Write(Request("iota", "id: 'quick'"));
  stream->CloseWrites();
  ASSERT_TRUE(Eventually([&] { return server.rig.ops.started == 2; }));
  server.rig.ops.Open();
  for (const auto& [id, error, bytes] : {std::tuple{"slow", "", AsBytes({0, 1})},
                                         {"bad", "INVALID_ARGUMENT: iota", ""},
                                         {"", "INVALID_ARGUMENT: cannot decode", ""},
                                         {"quick", "", AsBytes({0})}}) {
    inference::ModelStreamInferResponse answer;
    ASSERT_TRUE(stream->Read(answer));
    const ModelInferResponse& response = answer.infer_response();
    EXPECT_EQ(response.id(), id);
    EXPECT_TRUE(response.parameters().at("triton_final_response").bool_param());
    EXPECT_TRUE(answer.error_message().starts_with(error)) << answer.error_message();
    EXPECT_EQ(answer.error_message().empty() ? response.raw_output_contents().at(0) : "", bytes);
  }
  EXPECT_TRUE(Ok(stream->Finish()));

  Infer("iota", "");
  const auto count = [&](const char* op, const char* rpc, const char* status) {
    return server.Metric(StrCat(R"(kernelserve_requests_total{op=")", op, R"(",rpc=")", rpc,
                                R"(",status=")", status, "\"}"));
  };
  EXPECT_EQ(count("iota", "ModelInfer", "OK"), 1);
  EXPECT_EQ(count("iota", "ModelStreamInfer", "OK"), 2);
  EXPECT_EQ(count("iota", "ModelStreamInfer", "INVALID_ARGUMENT"), 1);
  EXPECT_EQ(count("unknown", "ModelStreamInfer", "INVALID_ARGUMENT"), 1);
  EXPECT_EQ(server.Metric(R"(kernelserve_steps_total{kernel="iota.fake",op="iota"})"), 3);
  const auto statistics = Ask<inference::ModelStatisticsResponse>(
      "ModelStatistics", FromText<inference::ModelRequest>("name: 'iota'"));
  EXPECT_EQ(statistics.model_stats().at(0).inference_stats().queue().count(), 3);
  EXPECT_EQ(statistics.model_stats().at(0).inference_stats().fail().count(), 1);
}

TEST_F(KServe, AStreamEndsAtItsFirstErrorIfTheCallerAsksForThat) {
  const auto stream =
      server.Open(Path("ModelStreamInfer"), {.headers = {{"triton_grpc_error", "true"}}});
  stream->Write(Request("iota", "id: 'slow' " + Text("hold", "true")));
  stream->Write(Request("iota", Text("n", "many")));
  stream->Write(Request("iota", "id: 'late'"));
  ASSERT_TRUE(Eventually([&] { return server.rig.ops.started == 2; }));
  server.rig.ops.Open();
  inference::ModelStreamInferResponse answer;
  ASSERT_TRUE(stream->Read(answer));
  EXPECT_EQ(answer.infer_response().id(), "slow");
  EXPECT_FALSE(stream->Read(answer));
  EXPECT_TRUE(Failed(stream->Finish(), kInvalidArgument, "'many'"));
}

TEST_F(KServe, APrefixDoesNotSkipATensorThatCannotBeUsed) {
  ASSERT_TRUE(Ok(server.rig.store().PreloadUnusable("p.digits", "its dtype is F64")));
  const std::string state = Text("resident.state", server.rig.Put({1}));
  const auto request = Request("append", state + Text("resident_prefix", "p"));
  EXPECT_TRUE(Failed(server.Call(Path("ModelInfer"), request), kFailedPrecondition, "F64"));
}

TEST_F(KServe, ARequestThatOutwaitsItsTimeoutNeverRuns) {
  const auto first = server.rig.StartHeld();
  const auto second = server.rig.StartHeld();
  const ModelInferRequest request = Request("iota", Parameter("timeout", "int64_param: 2000"));
  EXPECT_TRUE(Failed(server.Call(Path("ModelInfer"), request), kDeadlineExceeded, "passed"));
  EXPECT_EQ(server.rig.ops.started, 2);
  server.rig.ops.Open();
}

TEST_F(KServe, NothingIsReadyAfterADeviceFault) {
  const inference::ServerReadyRequest empty;
  EXPECT_TRUE(Ask<inference::ServerReadyResponse>("ServerReady", empty).ready());
  EXPECT_TRUE(IsReady("iota"));
  EXPECT_FALSE(IsReady("other"));
  const ModelInferRequest fatal = Request("iota", Text("fail", "device_fault"));
  EXPECT_TRUE(Failed(server.Call(Path("ModelInfer"), fatal), kInternal));
  EXPECT_FALSE(Ask<inference::ServerLiveResponse>("ServerLive", empty).live());
  EXPECT_FALSE(Ask<inference::ServerReadyResponse>("ServerReady", empty).ready());
  EXPECT_FALSE(IsReady("iota"));
}

}  // namespace
}  // namespace kernelserve::testing
