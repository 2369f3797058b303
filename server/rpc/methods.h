// The methods that the server answers.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "proto/wire.h"
#include "server/rpc/call.h"

namespace kernelserve::rpc {

// When a server that is shutting down still takes a new call.
enum class WhileDraining : uint8_t {
  kNever,
  kToDeliver,  // While some result has yet to be fetched. The shutdown then waits for the call.
  kAlways,
};

struct Method {
  std::string_view path;  // "/package.Service/Method".
  std::function<std::unique_ptr<Handler>(Call&)> make_handler = nullptr;
  WhileDraining while_draining = WhileDraining::kNever;
  bool is_probe = false;  // It needs no token, and so must tell nothing but the server's health.
  // It stays open for as long as its caller lives, and is no work: it does not count among the
  // calls in progress, and neither a caller who does not read nor a shutdown waits for it.
  bool is_background = false;
};

std::vector<Method> RunMethods();
std::vector<Method> ProgramMethods();
std::vector<Method> TensorMethods();
std::vector<Method> RegionMethods();
std::vector<Method> InfoMethods();
std::vector<Method> StandardMethods();

// The `op` label of a stored program's calls.
inline constexpr std::string_view kProgramLabel = "program";

// As wire::Decode, for a message that may have very many steps. Keep `turn` while the message
// lives.
Result<std::vector<wire::Payload>> DecodeSteps(Service& service, const grpc::ByteBuffer& buffer,
                                               google::protobuf::MessageLite& message,
                                               engine::Reservation& turn);

// For Outgoing::on_dropped: tensors whose handles nobody learnt could never be released.
std::function<void()> ReleaseLater(engine::Engine& engine, std::shared_ptr<engine::Session> session,
                                   std::vector<std::string> handles);

template <typename HandlerType>
std::unique_ptr<Handler> Make(Call& call) {
  return std::make_unique<HandlerType>(call);
}

// A unary method that is answered on the spot, without the device.
template <typename Request, auto kAnswer>
class Immediate final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    Request request;
    KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
    KS_ASSIGN_OR_RETURN(const auto response, kAnswer(call(), request));
    call().Reply({wire::Encode(response)});
    return {};
  }
};

}  // namespace kernelserve::rpc
