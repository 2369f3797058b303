// The gRPC server over an engine.
#pragma once

#include <functional>
#include <memory>

#include "kernelserve/status.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/options.h"

namespace kernelserve::rpc {

// The engine and the metrics must outlive it.
class RpcServer {
 public:
  static Result<std::unique_ptr<RpcServer>> Start(engine::Engine& engine, metrics::Metrics& metrics,
                                                  const RpcOptions& options);
  ~RpcServer();

  int port() const;
  // What the health service says: UNAVAILABLE once the device has failed or shutdown has begun.
  Status health() const;

  // Turns health to not serving, while calls are still accepted.
  void AnnounceStop();
  // Turns health to not serving, refuses new work, and gives accepted calls `grace_seconds` to
  // finish and to have their results fetched; the rest are answered UNAVAILABLE. Then stops
  // listening. Never waits for the device. While it waits for those calls, it calls `meanwhile`
  // every few milliseconds.
  void StopServing(double grace_seconds, const std::function<void()>& meanwhile = nullptr);
  // StopServing, and then stops the engine, which waits for whatever is on the device.
  void Shutdown(double grace_seconds);

 private:
  struct State;
  explicit RpcServer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kernelserve::rpc
