#include "server/metrics/gauges.h"

#include <absl/time/clock.h>
#include <unistd.h>

#include <fstream>
#include <optional>

#include "server/engine/engine.h"

namespace kernelserve::metrics {
namespace {

// Appends families of one series each.
class Writer {
 public:
  explicit Writer(std::vector<prometheus::MetricFamily>& families) : families_(families) {}

  // A value that is unknown is left out, since 0 would pass for a reading.
  void Gauge(std::string_view name, const char* help, std::optional<double> value) {
    if (value) Add(name, help, prometheus::MetricType::Gauge).gauge.value = *value;
  }

  void Counter(std::string_view name, const char* help, double value) {
    Add(name, help, prometheus::MetricType::Counter).counter.value = value;
  }

  void Info(std::string_view name, const char* help,
            std::vector<prometheus::ClientMetric::Label> labels) {
    prometheus::ClientMetric& metric = Add(name, help, prometheus::MetricType::Gauge);
    metric.label = std::move(labels);
    metric.gauge.value = 1;
  }

 private:
  prometheus::ClientMetric& Add(std::string_view name, const char* help,
                                prometheus::MetricType type) {
    families_.push_back({FullName(name), help, type, {}});
    return families_.back().metric.emplace_back();
  }

  std::vector<prometheus::MetricFamily>& families_;
};

std::optional<double> ProcessResidentBytes() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  if (!(std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages)) return std::nullopt;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

void WriteEngine(const engine::Engine& engine, Writer& out) {
  const DeviceInfo& device = engine.device();
  out.Info(
      "device_info", "The device that this process serves.",
      {{"arch", device.arch}, {"device", device.id}, {"name", device.name}, {"uuid", device.uuid}});
  out.Gauge("device_healthy", "1 until the device fails.", engine.health().ok());
  out.Gauge("streams", "Requests that can run at once.", engine.streams());

  const engine::Usage usage = engine.usage();
  out.Gauge("queued_requests", "Requests that wait for a stream.", usage.queued_requests);
  out.Gauge("queued_seconds", "The estimated device time of what waits.", usage.queued_seconds);
  out.Gauge("running_requests", "Requests on the device.", usage.running_requests);
  out.Gauge("sessions", "Open sessions, default ones aside.", usage.store.sessions);
  out.Gauge("resident_tensors", "Tensors that have a handle.", usage.store.tensors);
  out.Gauge("regions", "Registered regions of shared memory.", usage.store.regions);
  out.Gauge("programs", "Stored programs, with the models.", usage.store.programs);
  out.Gauge("program_plans", "Their plans, one for each set of input shapes.", usage.plans.plans);
  out.Counter("program_plans_made_total", "Plans made.", usage.plans.made);
  out.Counter("batch_failures_total", "Batches whose calls then ran one by one.",
              usage.failed_batches);

  const engine::GraphUsage& graphs = usage.memory.graphs;
  out.Gauge("graphs", "Captured graphs that wait for a call.", graphs.graphs);
  out.Gauge("device_graph_bytes", "Device memory for those graphs' scratch.", graphs.bytes);
  out.Counter("graph_captures_total", "Graphs captured.", graphs.captures);
  out.Counter("graph_failures_total", "Captures that failed.", graphs.failed_captures);

  const engine::MemoryUsage& memory = usage.memory;
  out.Gauge("device_limit_bytes", "The budget of device memory.", engine.limits().device_bytes);
  out.Gauge("device_used_bytes", "Device memory in use.", memory.device_bytes);
  out.Gauge("device_resident_bytes", "Device memory for resident tensors.", memory.resident_bytes);
  out.Gauge("device_packed_bytes", "Device memory for cached packed weights.", memory.packed_bytes);
  out.Gauge("device_pool_bytes", "Device memory held, in use or idle.", memory.device_pool_bytes);
  out.Gauge("host_limit_bytes", "The budget of host memory.", engine.limits().host_bytes);
  out.Gauge("host_used_bytes", "Host memory for requests and replies.", memory.host_bytes);
  out.Gauge("pinned_pool_bytes", "Pinned memory held for replies.", memory.pinned_pool_bytes);
}

void WriteGpu(const GpuReadings& gpu, Writer& out) {
  out.Gauge("gpu_utilization_ratio", "The share of time in which a kernel ran.", gpu.utilization);
  out.Gauge("gpu_memory_used_bytes", "The card's memory in use, by any process.", gpu.used_bytes);
  out.Gauge("gpu_memory_size_bytes", "The card's memory.", gpu.size_bytes);
  out.Gauge("gpu_power_watts", "The card's power draw.", gpu.watts);
  out.Gauge("gpu_power_limit_watts", "The draw at which the card slows down.", gpu.limit_watts);
  out.Gauge("gpu_temperature_celsius", "The temperature of the GPU's die.", gpu.celsius);
}

}  // namespace

Gauges::Gauges(const engine::Engine& engine)
    : engine_(engine),
      start_time_seconds_(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch())),
      sensors_(engine.device().uuid) {}

void Gauges::Collect(const ProcessState& process, std::vector<prometheus::MetricFamily>& families) {
  Writer out(families);
  out.Info("build_info", "The server's version.", {{"version", KERNELSERVE_VERSION}});
  out.Gauge("ready", "1 while /readyz succeeds.", process.ready);
  out.Counter("restarts_total", "Workers that the supervisor has replaced.", process.restarts);
  out.Gauge("start_time_seconds", "When this worker started, in Unix time.", start_time_seconds_);
  out.Gauge("process_resident_bytes", "This worker's resident set.", ProcessResidentBytes());
  WriteEngine(engine_, out);
  WriteGpu(sensors_.Read(), out);
}

}  // namespace kernelserve::metrics
