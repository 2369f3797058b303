#include "server/rpc/rpc_server.h"

#include <absl/time/clock.h>
#include <absl/time/time.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>

#include "proto/wire_channel.h"
#include "server/engine/common/periodic.h"
#include "server/rpc/call_queue.h"
#include "server/rpc/kserve/methods.h"
#include "server/rpc/listener.h"
#include "server/rpc/local_socket.h"
#include "server/rpc/tls.h"
#include "server/rpc/unix_users.h"

namespace kernelserve::rpc {
namespace {

constexpr absl::Duration kTickInterval = absl::Milliseconds(100);
constexpr absl::Duration kReloadInterval = absl::Milliseconds(500);
constexpr absl::Duration kDrainPollInterval = absl::Milliseconds(5);
// For the last answers to leave. An idle client may never acknowledge the goodbye.
constexpr auto kGoodbyeTime = std::chrono::milliseconds(500);

MethodTable AllMethods() {
  MethodTable table;
  for (const auto& methods : {RunMethods(), ProgramMethods(), TensorMethods(), RegionMethods(),
                              InfoMethods(), StandardMethods(), kserve::Methods()}) {
    for (const Method& method : methods) table[method.path] = method;
  }
  return table;
}

// gRPC counts every received byte that is still held, by it or by an admitted request. Beyond this
// it resets streams, which their callers see as RESOURCE_EXHAUSTED. Admission refuses first, so
// that happens only when much is arriving at once. Replies are in pinned memory, which it cannot
// see.
size_t ReceiveQuotaBytes(const engine::Engine& engine) {
  const engine::Limits& limits = engine.limits();
  return limits.host_bytes + limits.arriving_bytes - engine.usage().memory.pinned_pool_bytes;
}

}  // namespace

struct RpcServer::State {
  State(engine::Engine& engine, metrics::Metrics& metrics, const RpcOptions& options,
        Authenticator authenticator)
      : service{engine, metrics, options, std::move(authenticator)} {}

  Status Listen();
  void StartAccepting();

  void Warn(const std::string& text) const {
    if (service.options.on_warning) service.options.on_warning(text);
  }

  void Tick() {
    quota.Resize(ReceiveQuotaBytes(service.engine));
    const Clock::duration stall = engine::FromSeconds(service.options.stall_seconds);
    for (const auto& call : queue->Calls()) call->Tick(stall);
  }

  // A call may leave a result, and another call releases that, so calls are looked at twice.
  bool OwesAnswers() const {
    const auto has_calls = [&] {
      return std::ranges::any_of(queue->Calls(), &GrpcCall::HoldsUpShutdown);
    };
    return has_calls() || service.delivering() || has_calls();
  }

  void ReloadTokens() {
    std::string problem = service.authenticator.ReloadTokens().message();
    if (!problem.empty() && problem != tokens_problem) {
      Warn(problem + "; the earlier tokens stay in force");
    }
    tokens_problem = std::move(problem);
  }

  Service service;
  std::unique_ptr<LocalSocket> socket;
  grpc::ResourceQuota quota;
  MethodTable methods = AllMethods();
  grpc::AsyncGenericService generic;
  std::unique_ptr<CallQueue> queue;
  std::unique_ptr<grpc::Server> server;  // Refers to the queue until it dies.
  std::unique_ptr<Acceptor> tcp_acceptor;
  std::unique_ptr<UnixUsers> unix_users;
  std::unique_ptr<Listener> tcp_listener;
  std::unique_ptr<Listener> unix_listener;
  int port = 0;
  std::string tokens_problem;
  std::jthread ticker;
  std::jthread reloader;
};

Status RpcServer::State::Listen() {
  const RpcOptions& options = service.options;
  const engine::Limits& limits = service.engine.limits();
  KS_ASSIGN_OR_RETURN(const auto credentials, MakeCredentials(options.security));
  grpc::ServerBuilder builder;
  wire::TuneServer(builder);
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.message_bytes));
  builder.SetResourceQuota(quota.Resize(ReceiveQuotaBytes(service.engine)));
  if (!options.listen.empty()) {
    KS_ASSIGN_OR_RETURN(tcp_listener, Listener::Bind(options.listen));
    port = tcp_listener->port();
    tcp_acceptor = AddAcceptor(builder, credentials);
  }
  if (!options.socket.empty()) {
    KS_ASSIGN_OR_RETURN(socket, LocalSocket::Claim(options.socket, options.socket_mode));
    service.socket = socket.get();
    unix_listener = Listener::Adopt(socket->TakeListener());
    // Tokens tell callers apart by themselves.
    unix_users = std::make_unique<UnixUsers>(
        builder, options.socket_is_shared() && options.security.tokens.empty());
  }
  builder.RegisterAsyncGenericService(&generic);
  queue = std::make_unique<CallQueue>(service, methods, generic, builder.AddCompletionQueue(),
                                      options.threads);
  server = builder.BuildAndStart();
  if (server) return {};
  return Unavailable("gRPC cannot serve on ",
                     Quote(options.socket.empty() ? options.listen : options.socket));
}

void RpcServer::State::StartAccepting() {
  const int limit = service.options.connections;
  const auto take_tcp = [this](int from, int connection) {
    HandOver(*tcp_acceptor, from, connection);
  };
  const auto on_full = [this, limit] {
    Warn(StrCat("refusing connections: ", limit, " are open, which is --max-connections"));
  };
  const auto take_unix = [this](int from, int connection) {
    if (unix_users->Take(from, connection)) return;
    Warn(StrCat("refusing a connection: ", UnixUsers::kMaxOtherUsers,
                " other users have used the socket"));
  };
  const double silent_seconds = service.engine.limits().session_idle_seconds;
  if (tcp_listener) tcp_listener->Start(limit, silent_seconds, {take_tcp, on_full});
  if (unix_listener) unix_listener->Start(SIZE_MAX, silent_seconds, {take_unix, nullptr});
}

RpcServer::RpcServer(std::unique_ptr<State> state) : state_(std::move(state)) {}

RpcServer::~RpcServer() { Shutdown(0); }

Result<std::unique_ptr<RpcServer>> RpcServer::Start(engine::Engine& engine,
                                                    metrics::Metrics& metrics,
                                                    const RpcOptions& options) {
  KS_ASSIGN_OR_RETURN(Authenticator authenticator, Authenticator::Create(options));
  auto state = std::make_unique<State>(engine, metrics, options, std::move(authenticator));
  KS_RETURN_IF_ERROR(state->Listen());
  state->queue->Start();
  state->StartAccepting();
  if (!options.security.tokens.empty()) {
    state->reloader =
        engine::Periodically(kReloadInterval, [shared = state.get()] { shared->ReloadTokens(); });
  }
  state->ticker = engine::Periodically(kTickInterval, [shared = state.get()] { shared->Tick(); });
  return std::unique_ptr<RpcServer>(new RpcServer(std::move(state)));
}

int RpcServer::port() const { return state_->port; }

Status RpcServer::health() const { return state_->service.health(); }

void RpcServer::AnnounceStop() { state_->service.leaving = true; }

void RpcServer::StopServing(double grace_seconds, const std::function<void()>& meanwhile) {
  if (state_->service.draining.exchange(true)) return;
  const Clock::time_point deadline = Clock::now() + engine::FromSeconds(grace_seconds);
  state_->Tick();
  const auto wait_while = [&](const auto& condition) {
    while (condition() && Clock::now() < deadline) {
      absl::SleepFor(kDrainPollInterval);
      if (meanwhile) meanwhile();
    }
  };
  wait_while([&] { return state_->OwesAnswers(); });
  // Queued requests learn that they never ran. Any other call may have, so it gets no such reason.
  state_->service.engine.StopAdmitting();
  for (const auto& call : state_->queue->Calls()) {
    call->Abort(ShuttingDown().WithReason(ErrorReason::kNone));
  }
  state_->ticker = {};
  state_->unix_listener = nullptr;
  if (const std::unique_ptr<Listener> listener = std::move(state_->tcp_listener)) {
    listener->Stop();
    wait_while([&] { return listener->HasUnsentReplies(); });
  }
  state_->server->Shutdown(std::chrono::system_clock::now() + kGoodbyeTime);
}

void RpcServer::Shutdown(double grace_seconds) {
  StopServing(grace_seconds);
  state_->service.engine.Stop();
  state_->queue->AwaitLastCall();
}

}  // namespace kernelserve::rpc
