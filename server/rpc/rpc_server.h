// The gRPC server over an engine.
#pragma once

#include <memory>
#include <string>

#include "kernelserve/status.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"

namespace kernelserve::rpc {

struct RpcOptions {
  std::string listen = "127.0.0.1:0";
  int threads = 2;
  double stall_seconds = 60;
};

// The engine and the metrics must outlive it.
class RpcServer {
 public:
  static Result<std::unique_ptr<RpcServer>> Start(engine::Engine& engine, metrics::Metrics& metrics,
                                                  const RpcOptions& options);
  ~RpcServer();

  int port() const;

  // Turns health to not serving, refuses new work, and gives accepted calls `grace_seconds` to
  // finish; the rest are answered UNAVAILABLE. Then stops the engine, which waits for whatever is
  // on the device.
  void Shutdown(double grace_seconds);

 private:
  struct State;
  explicit RpcServer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kernelserve::rpc
