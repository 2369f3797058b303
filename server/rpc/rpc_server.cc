#include "server/rpc/rpc_server.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>

#include "proto/wire_channel.h"
#include "server/engine/periodic.h"
#include "server/rpc/call_queue.h"
#include "server/rpc/kserve/methods.h"

namespace kernelserve::rpc {
namespace {

constexpr auto kTickInterval = std::chrono::milliseconds(100);
constexpr auto kDrainPollInterval = std::chrono::milliseconds(5);
// For the last answers to leave. An idle client may never acknowledge the goodbye.
constexpr auto kGoodbyeTime = std::chrono::milliseconds(500);

MethodTable AllMethods() {
  MethodTable table;
  for (const auto& methods :
       {RunMethods(), TensorMethods(), InfoMethods(), StandardMethods(), kserve::Methods()}) {
    for (const Method& method : methods) table[method.path] = method;
  }
  return table;
}

}  // namespace

struct RpcServer::State {
  State(engine::Engine& engine, metrics::Metrics& metrics, const RpcOptions& options)
      : service{engine, metrics}, stall(engine::FromSeconds(options.stall_seconds)) {}

  std::vector<std::shared_ptr<GrpcCall>> Calls() const {
    std::vector<std::shared_ptr<GrpcCall>> calls;
    for (const auto& queue : queues) std::ranges::move(queue->Calls(), std::back_inserter(calls));
    return calls;
  }

  void Tick() const {
    for (const auto& call : Calls()) call->Tick(stall);
  }

  Service service;
  Clock::duration stall;
  MethodTable methods = AllMethods();
  grpc::AsyncGenericService generic;
  std::vector<std::unique_ptr<CallQueue>> queues;
  std::unique_ptr<grpc::Server> server;  // Refers to the queues until it dies.
  int port = 0;
  std::jthread ticker;
};

RpcServer::RpcServer(std::unique_ptr<State> state) : state_(std::move(state)) {}

RpcServer::~RpcServer() { Shutdown(0); }

Result<std::unique_ptr<RpcServer>> RpcServer::Start(engine::Engine& engine,
                                                    metrics::Metrics& metrics,
                                                    const RpcOptions& options) {
  auto state = std::make_unique<State>(engine, metrics, options);
  grpc::ServerBuilder builder;
  wire::TuneServer(builder);
  builder.SetMaxReceiveMessageSize(static_cast<int>(engine.limits().message_bytes));
  builder.AddListeningPort(options.listen, grpc::InsecureServerCredentials(), &state->port);
  builder.RegisterAsyncGenericService(&state->generic);
  for (int i = 0; i < options.threads; ++i) {
    state->queues.push_back(std::make_unique<CallQueue>(
        state->service, state->methods, state->generic, builder.AddCompletionQueue()));
  }
  state->server = builder.BuildAndStart();
  if (!state->server) {
    return Unavailable("cannot listen on ", Quote(options.listen),
                       ": the port is in use, or the address is not this machine's");
  }
  for (const auto& queue : state->queues) queue->Start();
  state->ticker = engine::Periodically(kTickInterval, [shared = state.get()] { shared->Tick(); });
  return std::unique_ptr<RpcServer>(new RpcServer(std::move(state)));
}

int RpcServer::port() const { return state_->port; }

Status RpcServer::health() const {
  return state_->service.draining ? ShuttingDown() : state_->service.engine.health();
}

void RpcServer::StopServing(double grace_seconds) {
  if (state_->service.draining.exchange(true)) return;
  const Clock::time_point deadline = Clock::now() + engine::FromSeconds(grace_seconds);
  state_->Tick();
  while (std::ranges::any_of(state_->Calls(), &GrpcCall::HoldsUpShutdown) &&
         Clock::now() < deadline) {
    std::this_thread::sleep_for(kDrainPollInterval);
  }
  for (const auto& call : state_->Calls()) call->Abort(ShuttingDown());
  state_->ticker = {};
  state_->server->Shutdown(std::chrono::system_clock::now() + kGoodbyeTime);
}

void RpcServer::Shutdown(double grace_seconds) {
  StopServing(grace_seconds);
  state_->service.engine.Stop();
  for (const auto& queue : state_->queues) queue->AwaitLastCall();
}

}  // namespace kernelserve::rpc
