// The metrics that are read at each scrape, not counted as calls go by.
#pragma once

#include <prometheus/metric_family.h>

#include <string>
#include <string_view>
#include <vector>

#include "server/metrics/nvml.h"

namespace kernelserve::engine {
class Engine;
}  // namespace kernelserve::engine

namespace kernelserve::metrics {

inline std::string FullName(std::string_view name) { return "kernelserve_" + std::string(name); }

// What the engine cannot know of the process around it.
struct ProcessState {
  bool ready = false;
  int restarts = 0;
};

// Safe to call from any thread.
class Gauges {
 public:
  explicit Gauges(const engine::Engine& engine);

  void Collect(const ProcessState& process, std::vector<prometheus::MetricFamily>& families);

 private:
  const engine::Engine& engine_;
  const double start_time_seconds_;
  GpuSensors sensors_;
};

}  // namespace kernelserve::metrics
