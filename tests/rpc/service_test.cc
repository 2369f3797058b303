// Each method, over a real connection.
#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/descriptor_database.h>

#include <numeric>
#include <set>

#include "standard/reflection.pb.h"
#include "tests/rpc/test_server.h"

namespace kernelserve::testing {
namespace {

using enum StatusCode;

v1::WriteTensorRequest Chunk(const std::string& handle, uint64_t offset, std::string data) {
  v1::WriteTensorRequest chunk;
  chunk.set_handle(handle);
  chunk.set_offset(offset);
  chunk.set_data(std::move(data));
  return chunk;
}

std::string Download(TestServer& server, const std::string& request_text) {
  const auto request = FromText<v1::ReadTensorRequest>(request_text);
  const auto call = server.Send(wire::kReadTensorPath, request);
  std::string bytes;
  int messages = 0;
  for (v1::ReadTensorResponse chunk; call->Read(chunk); ++messages) {
    EXPECT_EQ(chunk.has_tensor(), messages == 0);
    EXPECT_EQ(chunk.offset(), request.offset() + bytes.size());
    EXPECT_LE(chunk.data().size(), request.chunk_bytes() > 0 ? request.chunk_bytes() : kMiB);
    bytes += chunk.data();
  }
  EXPECT_GT(messages, 0);
  EXPECT_TRUE(Ok(call->Finish()));
  return bytes;
}

TEST(RunMethod, AnswersAStockClient) {
  TestServer server;
  auto request = FromText<v1::RunRequest>(R"(
      id: "mine"
      steps {
        op: "copy"
        inputs { key: "x" value { tensor { spec { dtype: I32 shape: 2 } payload: 1 } } }
        outputs { name: "negated" }
        outputs { name: "out" delivery: DELIVERY_RESIDENT }
      })");
  request.add_payloads("unused");
  request.add_payloads(AsBytes({1, 2}));
  v1::RunResponse response;
  ASSERT_TRUE(Ok(server.Call(wire::kRunPath, request, &response)));
  EXPECT_EQ(response.id(), "mine");
  EXPECT_EQ(response.device(), "cpu");
  const v1::StepResult& step = response.steps(0);
  EXPECT_EQ(step.kernel(), "copy.fake");
  EXPECT_EQ(response.payloads(step.outputs(0).tensor().payload()), AsBytes({-1, -2}));
  EXPECT_EQ(server.rig.Get(step.outputs(1).resident().handle()), Ints({1, 2}));
}

TEST(RunMethod, MessagesReachTheLimitInBothDirections) {
  TestServer server({.limits = {.device_bytes = 256 * kMiB}});
  const int64_t size = (64 * kMiB - 4096) / 4;
  auto request = FromText<v1::RunRequest>(
      StrCat(R"(steps { op: "copy" inputs { key: "x" value { tensor { spec { dtype: I32 shape: )",
             size, " } } } } }"));
  request.add_payloads(std::string(4 * size, 'k'));
  v1::RunResponse response;
  ASSERT_TRUE(Ok(server.Call(wire::kRunPath, request, &response)));
  EXPECT_TRUE(response.payloads(0) == request.payloads(0));
  EXPECT_LE(response.ByteSizeLong(), 64U * kMiB);

  request.add_payloads(std::string(4096, 'k'));
  EXPECT_TRUE(Failed(server.Call(wire::kRunPath, request), kResourceExhausted));
  EXPECT_TRUE(Ok(server.Call(wire::kRunPath, IotaRequest(1))));
}

TEST(RunMethod, NamesWhatOnlyTheWireCanGetWrong) {
  TestServer server;
  for (const auto& [more, message] : std::vector<std::pair<std::string, std::string>>{
           {R"(inputs { key: "x" value {} })",
            "input 'x': it has no tensor, handle, from_step, shared or"},
           {R"(inputs { key: "x" value { tensor {} } })", "dtype"},
           {R"(attrs { key: "hold" value {} })", "'hold'"},
           {"outputs { delivery: 9 }", "delivery 9"}}) {
    EXPECT_TRUE(
        Failed(server.Call(wire::kRunPath, IotaRequest(1, more)), kInvalidArgument, message));
  }
  const auto silent = server.Open(wire::kRunPath);
  silent->CloseWrites();
  EXPECT_TRUE(Failed(silent->Finish(), kInvalidArgument, "no request message"));
  EXPECT_TRUE(Failed(server.Call("/kernelserve.v1.KernelServe/Walk", IotaRequest(1)),
                     kUnimplemented, "Walk"));
}

TEST(RunStream, IsPipelinedAndAnswersInOrderThroughErrors) {
  TestServer server;
  const auto stream = server.Open(wire::kRunStreamPath);
  std::vector requests = {IotaRequest(1, kHold), IotaRequest(-1), IotaRequest(3)};
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].set_id(std::to_string(i));
    ASSERT_TRUE(stream->Write(requests[i]));
  }
  ASSERT_TRUE(stream->WriteBytes("\xff"));
  stream->CloseWrites();
  ASSERT_TRUE(Eventually([&] { return server.rig.ops.started == 2; }));
  server.rig.ops.Open();

  std::string answers;
  for (v1::RunStreamResponse response; stream->Read(response);) {
    answers += StrCat(response.result().id(), ":", response.error().code(), ":",
                      response.payloads().empty() ? 0 : response.payloads(0).size(), " ");
  }
  EXPECT_EQ(answers, "0:0:4 1:3:0 2:0:12 :3:0 ");
  EXPECT_TRUE(Ok(stream->Finish()));
}

TEST(RunStream, SlowsAFastCallerDownInsteadOfRefusingIt) {
  TestServer server({.limits = {.host_bytes = 8 * kMiB}, .streams = 1});
  const auto stream = server.Open(wire::kRunStreamPath);
  constexpr int kRequests = 40;
  for (int i = 0; i < kRequests; ++i) ASSERT_TRUE(stream->Write(IotaRequest(kMiB / 4, kHold)));
  ASSERT_TRUE(Eventually([&] { return server.rig.engine().congested(); }));
  server.rig.ops.Open();
  for (int i = 0; i < kRequests; ++i) {
    v1::RunStreamResponse response;
    ASSERT_TRUE(stream->Read(response));
    EXPECT_FALSE(response.has_error()) << response.error().message();
  }
}

TEST(TensorMethods, RoundTripOverSeveralStreams) {
  TestServer server;
  Ints values(2'500'001);
  std::iota(values.begin(), values.end(), 0);
  const std::string bytes = AsBytes(values);
  v1::CreateTensorResponse created;
  ASSERT_TRUE(Ok(server.Call(
      wire::kCreateTensorPath,
      FromText<v1::CreateTensorRequest>("spec { dtype: I32 shape: 2500001 }"), &created)));
  const std::string handle = created.tensor().handle();
  const std::string named = StrCat("handle: '", handle, "'");

  constexpr size_t kChunk = 700'001;
  const std::array streams = {server.Open(wire::kWriteTensorPath),
                              server.Open(wire::kWriteTensorPath)};
  for (size_t i = 0; i * kChunk < bytes.size(); ++i) {
    ASSERT_TRUE(streams[i % 2]->Write(
        Chunk(i < 2 ? handle : "", i * kChunk, bytes.substr(i * kChunk, kChunk))));
  }
  uint64_t written = 0;
  for (const auto& stream : streams) {
    stream->CloseWrites();
    v1::WriteTensorResponse response;
    ASSERT_TRUE(stream->Read(response));
    written += response.bytes_written();
  }
  EXPECT_EQ(written, bytes.size());
  ASSERT_TRUE(Ok(server.Call(wire::kSealTensorPath, FromText<v1::SealTensorRequest>(named))));

  EXPECT_TRUE(Download(server, named) == bytes);
  EXPECT_EQ(Download(server, named + " offset: 5 length: 10 chunk_bytes: 3"), bytes.substr(5, 10));
  EXPECT_EQ(Download(server, named + " length: 0"), "");

  const auto release = FromText<v1::ReleaseTensorsRequest>(StrCat("handles: '", handle, "'"));
  EXPECT_TRUE(Ok(server.Call(wire::kReleaseTensorsPath, release)));
  EXPECT_EQ(server.rig.usage().memory.device_bytes, 0);
}

TEST(TensorMethods, ABadChunkEndsItsStreamAndLosesNothing) {
  TestServer server;
  const std::string handle = server.rig.Create(IntsSpec(2))->handle;
  EXPECT_TRUE(Ok(server.Call(wire::kWriteTensorPath, Chunk(handle, 0, AsBytes({1})))));
  EXPECT_TRUE(Failed(server.Call(wire::kWriteTensorPath, Chunk(handle, 6, "abc")), kOutOfRange));
  EXPECT_TRUE(Failed(server.Call(wire::kWriteTensorPath, Chunk("", 0, "a")), kInvalidArgument,
                     "needs a handle"));
  EXPECT_TRUE(Ok(server.Call(wire::kWriteTensorPath, Chunk(handle, 4, AsBytes({2})))));
  EXPECT_TRUE(Ok(server.rig.Seal(handle)));
  EXPECT_EQ(server.rig.Get(handle), Ints({1, 2}));
}

TEST(SessionMethods, TheMetadataPicksTheSession) {
  TestServer server;
  v1::OpenSessionResponse opened;
  ASSERT_TRUE(Ok(server.Call(wire::kOpenSessionPath, v1::OpenSessionRequest(), &opened)));
  const CallSettings mine = {opened.session()};
  ASSERT_TRUE(Ok(server.Call(
      wire::kRunPath, IotaRequest(2, "outputs { delivery: DELIVERY_RESIDENT }"), nullptr, mine)));
  v1::ListTensorsResponse listed;
  EXPECT_TRUE(Ok(server.Call(wire::kListTensorsPath, v1::ListTensorsRequest(), &listed, mine)));
  EXPECT_EQ(listed.tensors_size(), 1);
  EXPECT_TRUE(Ok(server.Call(wire::kListTensorsPath, v1::ListTensorsRequest(), &listed)));
  EXPECT_EQ(listed.tensors_size(), 0);

  EXPECT_TRUE(Ok(server.Call(wire::kCloseSessionPath, v1::CloseSessionRequest(), nullptr, mine)));
  EXPECT_TRUE(
      Failed(server.Call(wire::kRunPath, IotaRequest(1), nullptr, mine), kNotFound, "session"));
  v1::ServerInfoResponse info;
  EXPECT_TRUE(Ok(server.Call(wire::kServerInfoPath, v1::ServerInfoRequest(), &info, mine)));
  EXPECT_EQ(info.epoch(), server.rig.store().epoch());
  EXPECT_EQ(info.limits().device_bytes(), 64U * kMiB);
  EXPECT_EQ(info.usage().tensors(), 0U);
}

TEST(InfoMethods, ListOpsGivesSchemasAndKernels) {
  TestServer server;
  v1::ListOpsResponse response;
  ASSERT_TRUE(Ok(server.Call(wire::kListOpsPath, v1::ListOpsRequest(), &response)));
  ASSERT_EQ(response.ops_size(), 7);
  const v1::OpSchema& append = response.ops(0);
  EXPECT_TRUE(append.inputs(0).in_place());
  EXPECT_TRUE(append.inputs(1).is_optional());
  EXPECT_EQ(append.attrs(0).type(), "int");
  EXPECT_EQ(append.kernels(0).name(), "append.fake");
  EXPECT_TRUE(Failed(server.Call(wire::kListOpsPath, FromText<v1::ListOpsRequest>("op: 'x'")),
                     kInvalidArgument, "unknown operator"));
}

TEST(Reflection, ListsAndDescribesTheService) {
  using grpc::reflection::v1::ServerReflectionRequest;
  TestServer server;
  for (const char* version : {"v1", "v1alpha"}) {
    const auto stream =
        server.Open(StrCat("/grpc.reflection.", version, ".ServerReflection/ServerReflectionInfo"));
    const auto ask = [&](const std::string& text) {
      grpc::reflection::v1::ServerReflectionResponse response;
      EXPECT_TRUE(stream->Write(FromText<ServerReflectionRequest>(text)) && stream->Read(response));
      return response;
    };
    EXPECT_EQ(ask("file_containing_symbol: 'no.Such'").error_response().error_code(), 5);
    std::set<std::string> services;
    const auto listed = ask("list_services: ''");
    for (const auto& service : listed.list_services_response().service()) {
      services.insert(service.name());
      // The files must be enough to rebuild the service with no other knowledge.
      const auto found = ask(StrCat("file_containing_symbol: '", service.name(), "'"));
      google::protobuf::SimpleDescriptorDatabase files;
      for (const std::string& bytes : found.file_descriptor_response().file_descriptor_proto()) {
        google::protobuf::FileDescriptorProto file;
        ASSERT_TRUE(file.ParseFromString(bytes) && files.Add(file));
      }
      EXPECT_NE(google::protobuf::DescriptorPool(&files).FindServiceByName(service.name()),
                nullptr);
    }
    EXPECT_TRUE(services.contains(wire::kServiceName));
    EXPECT_TRUE(services.contains("inference.GRPCInferenceService"));
  }
}

TEST(Metrics, CountEveryCallAndHoldNoCallersText) {
  TestServer server;
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(Ok(server.Call(wire::kRunPath, IotaRequest(1))));
  EXPECT_FALSE(server.Call(wire::kRunPath, IotaRequest(-1)).ok());
  EXPECT_FALSE(
      server.Call(wire::kRunPath, FromText<v1::RunRequest>("steps { op: 'secret' }")).ok());
  EXPECT_FALSE(server.Call("/secret.Service/secret", IotaRequest(1)).ok());
  EXPECT_TRUE(Ok(server.Call(wire::kRunStreamPath, IotaRequest(1))));
  server.rig.Put({1});

  for (const auto& [series, value] : std::vector<std::pair<std::string, double>>{
           {R"(requests_total{op="iota",rpc="Run",status="OK"})", 3},
           {R"(requests_total{op="iota",rpc="Run",status="INVALID_ARGUMENT"})", 1},
           {R"(requests_total{op="unknown",rpc="Run",status="INVALID_ARGUMENT"})", 1},
           {R"(requests_total{op="",rpc="unknown",status="UNIMPLEMENTED"})", 1},
           {R"(request_seconds_count{rpc="Run"})", 5},
           {R"(request_seconds_count{rpc="RunStream"})", 1},
           {R"(phase_seconds_count{op="iota",phase="kernel"})", 4},
           {R"(steps_total{kernel="iota.fake",op="iota"})", 4},
           {"resident_tensors", 1}}) {
    EXPECT_EQ(server.Metric("kernelserve_" + series), value) << series;
  }
  EXPECT_EQ(server.metrics.Text().find("secret"), std::string::npos);
}

}  // namespace
}  // namespace kernelserve::testing
