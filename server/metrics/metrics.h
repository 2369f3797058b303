// The server's Prometheus metrics and HTTP probes. docs/metrics.md lists them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "kernelserve/status.h"

namespace kernelserve::engine {
class Engine;
struct RunResult;
}  // namespace kernelserve::engine

namespace kernelserve::metrics {

// Every label passed here must come from a fixed set, never from a caller's text, and must
// outlive this object. Safe to call from any thread.
class Metrics {
 public:
  // The engine's gauges are read at each scrape.
  explicit Metrics(const engine::Engine& engine);
  ~Metrics();

  // Serves /metrics, /healthz and /readyz at HOST:PORT until this dies, and returns the port.
  Result<int> Expose(const std::string& address);
  // What a scrape gets.
  std::string Text() const;

  // How many processes have served this device before this one.
  void set_restarts(int restarts);
  // The server is ready while there is a `check`, and it and the device are well. Once this
  // returns, the previous one is not running and is never called again.
  void set_readiness(std::function<Status()> check);

  void CountRequest(std::string_view rpc, std::string_view op, StatusCode code, double seconds);
  void ObserveRun(std::string_view op, const engine::RunResult& result);
  // One round of a loop, which counts as a run too.
  void ObserveRound(const engine::RunResult& result);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kernelserve::metrics
