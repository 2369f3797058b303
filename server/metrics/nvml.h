// An NVIDIA card's sensors, read through the driver's management library where there is one.
#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>
#include <optional>
#include <string>

namespace kernelserve::metrics {

// Each is absent where the card does not report it, as utilisation is under MIG.
struct GpuReadings {
  std::optional<double> utilization;  // From 0 to 1.
  std::optional<double> used_bytes;
  std::optional<double> size_bytes;
  std::optional<double> watts;
  std::optional<double> limit_watts;
  std::optional<double> celsius;
};

// Safe to call from any thread.
class GpuSensors {
 public:
  // By UUID, because NVML and CUDA number the cards differently.
  explicit GpuSensors(std::string uuid);
  ~GpuSensors();

  // Empty without a UUID, the library or that card. The first call loads the library, which keeps
  // that out of the server's start.
  GpuReadings Read();

 private:
  class Nvml;

  const std::string uuid_;
  absl::Mutex mutex_;
  bool idle_ ABSL_GUARDED_BY(mutex_) = true;
  std::unique_ptr<Nvml> nvml_;  // Only the thread that has cleared `idle_` uses it.
};

}  // namespace kernelserve::metrics
