// An RPC server over the test rig, and a client that can send anything.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <map>
#include <optional>
#include <string>

#include "kernelserve/v1/service.pb.h"
#include "proto/wire_channel.h"
#include "server/metrics/metrics.h"
#include "server/rpc/rpc_server.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {

using google::protobuf::Message;

struct CallSettings {
  std::string session = {};
  double timeout_seconds = 60;
  std::map<std::string, std::string> headers = {};
};

// A blocking call of any shape. It uses plain protobuf, as a generated stub would.
class RawCall {
 public:
  RawCall(const std::shared_ptr<grpc::Channel>& channel, const std::string& path,
          const CallSettings& settings);
  // Cancels the call if it is not finished.
  ~RawCall();

  bool WriteBytes(const std::string& bytes);
  bool Write(const Message& message) { return WriteBytes(message.SerializeAsString()); }
  void CloseWrites();
  // False when there are no more.
  bool Read(Message& message);
  // Skips any messages that are left.
  Status Finish();

 private:
  bool Await();
  std::optional<std::string> ReadBytes();

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  bool finished_ = false;
};

class TestServer {
 public:
  explicit TestServer(engine::EngineOptions engine = {}, const rpc::RpcOptions& rpc = {});
  ~TestServer() { rig.ops.Open(); }

  std::unique_ptr<RawCall> Open(const std::string& path, const CallSettings& settings = {});
  // Sends the only request, and leaves the answer to be read.
  std::unique_ptr<RawCall> Send(const std::string& path, const Message& request,
                                const CallSettings& settings = {});
  Status Call(const std::string& path, const Message& request, Message* response = nullptr,
              const CallSettings& settings = {});

  // The value of one series, as in `kernelserve_sessions`; 0 when there is none.
  double Metric(const std::string& series) const;

  Rig rig;
  metrics::Metrics metrics{rig.engine()};
  std::unique_ptr<rpc::RpcServer> server;
  std::shared_ptr<grpc::Channel> channel;
};

void ParseText(const std::string& text, Message& message);

template <typename T>
T FromText(const std::string& text) {
  T message;
  ParseText(text, message);
  return message;
}

// One iota step. `more` is further fields of the step, in text format.
v1::RunRequest IotaRequest(int64_t n, const std::string& more = {});
inline constexpr const char* kHold = R"(attrs { key: "hold" value { bool_value: true } })";

std::string AsBytes(const Ints& values);

}  // namespace kernelserve::testing
