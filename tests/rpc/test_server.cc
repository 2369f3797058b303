#include "tests/rpc/test_server.h"

#include <google/protobuf/text_format.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "proto/wire_convert.h"

namespace kernelserve::testing {

RawCall::RawCall(const std::shared_ptr<grpc::Channel>& channel, const std::string& path,
                 const CallSettings& settings) {
  if (!settings.session.empty()) context_.AddMetadata(wire::kSessionKey, settings.session);
  for (const auto& [key, value] : settings.headers) context_.AddMetadata(key, value);
  context_.set_deadline(std::chrono::system_clock::now() +
                        engine::FromSeconds(settings.timeout_seconds));
  stream_ = grpc::GenericStub(channel).PrepareCall(&context_, path, &queue_);
  stream_->StartCall(this);
  Await();
}

RawCall::~RawCall() {
  if (!finished_) {
    context_.TryCancel();
    std::ignore = Finish();
  }
  queue_.Shutdown();
  Await();
}

bool RawCall::WriteBytes(const std::string& bytes) {
  const grpc::Slice slice(bytes);
  stream_->Write(grpc::ByteBuffer(&slice, 1), this);
  return Await();
}

void RawCall::CloseWrites() {
  stream_->WritesDone(this);
  Await();
}

bool RawCall::Read(Message& message) {
  const std::optional<std::string> bytes = ReadBytes();
  if (!bytes) return false;
  EXPECT_TRUE(message.ParseFromString(*bytes));
  return true;
}

Status RawCall::Finish() {
  while (ReadBytes()) {
  }
  grpc::Status status;
  stream_->Finish(&status, this);
  Await();
  finished_ = true;
  const auto& trailers = context_.GetServerTrailingMetadata();
  const auto trailer = [&](const char* key) {
    const auto found = trailers.find(key);
    return found == trailers.end() ? "0" : std::string(found->second.begin(), found->second.end());
  };
  return wire::FromGrpc(status)
      .WithRetryAfterMs(std::stoi(trailer(wire::kRetryAfterKey)))
      .WithReason(ParseErrorReason(trailer(wire::kReasonKey)));
}

bool RawCall::Await() {
  void* tag = nullptr;
  bool ok = false;
  return queue_.Next(&tag, &ok) && ok;
}

std::optional<std::string> RawCall::ReadBytes() {
  grpc::ByteBuffer buffer;
  stream_->Read(&buffer, this);
  grpc::Slice slice;
  if (!Await() || !buffer.DumpToSingleSlice(&slice).ok()) return std::nullopt;
  return std::string(slice.begin(), slice.end());
}

TestServer::TestServer(engine::EngineOptions engine, const rpc::RpcOptions& rpc)
    : rig(std::move(engine)), server(*rpc::RpcServer::Start(rig.engine(), metrics, rpc)) {
  grpc::ChannelArguments arguments;
  wire::TuneChannel(arguments);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  channel = grpc::CreateCustomChannel(StrCat("127.0.0.1:", server->port()),
                                      grpc::InsecureChannelCredentials(), arguments);
}

std::unique_ptr<RawCall> TestServer::Open(const std::string& path, const CallSettings& settings) {
  return std::make_unique<RawCall>(channel, path, settings);
}

std::unique_ptr<RawCall> TestServer::Send(const std::string& path, const Message& request,
                                          const CallSettings& settings) {
  std::unique_ptr<RawCall> call = Open(path, settings);
  call->Write(request);
  call->CloseWrites();
  return call;
}

Status TestServer::Call(const std::string& path, const Message& request, Message* response,
                        const CallSettings& settings) {
  const std::unique_ptr<RawCall> call = Send(path, request, settings);
  if (response != nullptr) call->Read(*response);
  return call->Finish();
}

double TestServer::Metric(const std::string& series) const {
  const std::string text = metrics.Text();
  const size_t line = text.find("\n" + series + " ");
  return line == std::string::npos ? 0 : std::stod(text.substr(line + series.size() + 2, 32));
}

void ParseText(const std::string& text, Message& message) {
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
}

v1::RunRequest IotaRequest(int64_t n, const std::string& more) {
  return FromText<v1::RunRequest>(
      StrCat(R"(steps { op: "iota" attrs { key: "n" value { int_value: )", n, " } } ", more, " }"));
}

std::string AsBytes(const Ints& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int32_t)};
}

}  // namespace kernelserve::testing
