#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <map>
#include <mutex>

#include "server/engine/engine.h"

namespace kernelserve::metrics {
namespace {

// 10 microseconds to 100 seconds.
prometheus::Histogram::BucketBoundaries SecondsBuckets() {
  return {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 1e-2, 2.5e-2,
          5e-2, 0.1,    0.25, 0.5,  1,      2.5,  5,    10,     25,   50,   100};
}

// A family with up to three labels. Finding a series here allocates nothing, unlike Family::Add.
template <typename Metric>
class Series {
 public:
  using Labels = std::array<std::string_view, 3>;

  Series(prometheus::Family<Metric>& family, const Labels& names)
      : family_(family), names_(names) {}

  Metric& operator[](const Labels& values) {
    const std::scoped_lock lock(mutex_);
    Metric*& metric = known_[values];
    if (metric == nullptr) metric = &Add(values);
    return *metric;
  }

 private:
  Metric& Add(const Labels& values) {
    prometheus::Labels labels;
    for (size_t i = 0; i < names_.size() && !names_[i].empty(); ++i) {
      labels.emplace(names_[i], values[i]);
    }
    if constexpr (std::is_same_v<Metric, prometheus::Histogram>) {
      return family_.Add(labels, SecondsBuckets());
    } else {
      return family_.Add(labels);
    }
  }

  prometheus::Family<Metric>& family_;
  const Labels names_;
  std::mutex mutex_;
  std::map<Labels, Metric*> known_;
};

template <typename Builder>
auto& Family(prometheus::Registry& registry, Builder builder, std::string_view name,
             const char* help) {
  return builder.Name(StrCat("kernelserve_", name)).Help(help).Register(registry);
}

// Adds the engine's present state to what has been counted.
class Collector final : public prometheus::Collectable {
 public:
  Collector(const engine::Engine& engine, const prometheus::Registry& counted)
      : engine_(engine), counted_(counted) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    std::vector<prometheus::MetricFamily> families = counted_.Collect();
    const auto gauge = [&](std::string_view name, const char* help, int64_t value) {
      prometheus::ClientMetric metric;
      metric.gauge.value = static_cast<double>(value);
      families.push_back(
          {StrCat("kernelserve_", name), help, prometheus::MetricType::Gauge, {metric}});
    };
    const engine::Usage usage = engine_.usage();
    const engine::MemoryUsage& memory = usage.memory;
    gauge("device_healthy", "1 until the device fails.", engine_.health().ok() ? 1 : 0);
    gauge("queued_requests", "Requests that wait for a stream.", usage.queued_requests);
    gauge("running_requests", "Requests on the device.", usage.running_requests);
    gauge("sessions", "Open sessions, the default one aside.", usage.store.sessions);
    gauge("resident_tensors", "Tensors that have a handle.", usage.store.tensors);
    gauge("device_limit_bytes", "The budget of device memory.", engine_.limits().device_bytes);
    gauge("device_used_bytes", "Device memory in use.", memory.device_bytes);
    gauge("device_resident_bytes", "Device memory for resident tensors.", memory.resident_bytes);
    gauge("device_packed_bytes", "Device memory for cached packed weights.", memory.packed_bytes);
    gauge("device_pool_bytes", "Device memory held, in use or idle.", memory.device_pool_bytes);
    gauge("host_limit_bytes", "The budget of host memory.", engine_.limits().host_bytes);
    gauge("host_used_bytes", "Host memory for requests and replies.", memory.host_bytes);
    gauge("pinned_pool_bytes", "Pinned memory held for replies.", memory.pinned_pool_bytes);
    return families;
  }

 private:
  const engine::Engine& engine_;
  const prometheus::Registry& counted_;
};

}  // namespace

struct Metrics::State {
  prometheus::Registry registry;
  Series<prometheus::Counter> requests = {
      Family(registry, prometheus::BuildCounter(), "requests_total", "Answered requests."),
      {"rpc", "op", "status"}};
  Series<prometheus::Histogram> request_seconds = {
      Family(registry, prometheus::BuildHistogram(), "request_seconds",
             "From arrival to the answer."),
      {"rpc"}};
  Series<prometheus::Histogram> phase_seconds = {
      Family(registry, prometheus::BuildHistogram(), "phase_seconds",
             "The phases of successful runs."),
      {"op", "phase"}};
  Series<prometheus::Counter> steps = {
      Family(registry, prometheus::BuildCounter(), "steps_total", "The steps of successful runs."),
      {"op", "kernel"}};
  std::shared_ptr<Collector> collector;
  std::unique_ptr<prometheus::Exposer> exposer;  // Last, so that scrapes end first.
};

Metrics::Metrics(const engine::Engine& engine) : state_(std::make_unique<State>()) {
  state_->collector = std::make_shared<Collector>(engine, state_->registry);
}

Metrics::~Metrics() = default;

Result<int> Metrics::Expose(const std::string& address) {
  try {
    // The timeout keeps a silent connection from holding one of the few threads.
    state_->exposer = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", address, "num_threads", "4", "request_timeout_ms", "2000"});
  } catch (const std::exception&) {
    return Unavailable("cannot serve metrics on ", Quote(address),
                       ": the port is in use, or the address is not this machine's");
  }
  state_->exposer->RegisterCollectable(state_->collector);
  return state_->exposer->GetListeningPorts().at(0);
}

std::string Metrics::Text() const {
  return prometheus::TextSerializer().Serialize(state_->collector->Collect());
}

void Metrics::CountRequest(std::string_view rpc, std::string_view op, StatusCode code,
                           double seconds) {
  state_->requests[{rpc, op, StatusCodeName(code)}].Increment();
  state_->request_seconds[{rpc}].Observe(seconds);
}

void Metrics::ObserveRun(std::string_view op, const engine::RunResult& result) {
  const auto observe = [&](std::string_view phase, double micros) {
    state_->phase_seconds[{op, phase}].Observe(micros * 1e-6);
  };
  observe("queue", result.timing.queue_us);
  observe("upload", result.timing.upload_us);
  observe("kernel", result.timing.kernel_us);
  observe("download", result.timing.download_us);
  observe("total", result.timing.total_us);
  for (const engine::StepResult& step : result.steps) {
    state_->steps[{step.kernel->op, step.kernel->name}].Increment();
  }
}

}  // namespace kernelserve::metrics
