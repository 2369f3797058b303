#include "server/metrics/metrics.h"

#include <absl/container/node_hash_map.h>
#include <absl/synchronization/mutex.h>
#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <atomic>
#include <tuple>

#include "server/engine/engine.h"
#include "server/metrics/gauges.h"
#include "server/metrics/http_server.h"

namespace kernelserve::metrics {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Histogram;

// 10 microseconds to 100 seconds.
Histogram::BucketBoundaries SecondsBuckets() {
  return {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 1e-2, 2.5e-2,
          5e-2, 0.1,    0.25, 0.5,  1,      2.5,  5,    10,     25,   50,   100};
}

Histogram::BucketBoundaries PowersOfTwo(int most) {
  Histogram::BucketBoundaries bounds;
  for (int bound = 1; bound <= most; bound *= 2) bounds.push_back(bound);
  return bounds;
}

// Remembers the series that one event updates. Finding them here takes one look-up and allocates
// nothing, unlike Family::Add.
template <typename Key, typename Series>
class SeriesCache {
 public:
  template <typename Make>
  const Series& Find(const Key& key, const Make& make) {
    const absl::MutexLock lock(&mutex_);
    auto found = known_.find(key);
    if (found == known_.end()) found = known_.emplace(key, make()).first;
    return found->second;
  }

 private:
  absl::Mutex mutex_;
  absl::node_hash_map<Key, Series> known_ ABSL_GUARDED_BY(mutex_);
};

struct RequestSeries {
  Counter& count;
  Histogram& seconds;
};

struct PhaseSeries {
  Histogram& queue;
  Histogram& upload;
  Histogram& kernel;
  Histogram& download;
  Histogram& total;
};

struct StepSeries {
  Counter& count;
  Counter& seconds;
  Counter& flops;
  Counter& bytes;
};

// The reason stays in the log: a fault's message holds the shapes of a caller's tensors.
HttpReply ProbeReply(bool well) {
  return well ? HttpReply{.body = "ok\n"} : HttpReply{.code = 503, .body = "unavailable\n"};
}

}  // namespace

struct Metrics::State {
  explicit State(const engine::Engine& served) : engine(served), gauges(served) {}

  Family<Counter>& Counters(std::string_view name, const char* help) {
    return prometheus::BuildCounter().Name(FullName(name)).Help(help).Register(registry);
  }
  Family<Histogram>& Histograms(std::string_view name, const char* help) {
    return prometheus::BuildHistogram().Name(FullName(name)).Help(help).Register(registry);
  }

  bool Ready() {
    const absl::MutexLock lock(&readiness_mutex);
    return readiness && readiness().ok() && engine.health().ok();
  }

  const engine::Engine& engine;
  const Kernel program = {.op = "program", .name = "program"};  // For the labels of its steps.
  Gauges gauges;
  std::atomic<int> restarts = 0;
  absl::Mutex readiness_mutex;
  std::function<Status()> readiness ABSL_GUARDED_BY(readiness_mutex);

  prometheus::Registry registry;
  Family<Counter>& requests = Counters("requests_total", "Answered requests.");
  Family<Histogram>& request_seconds = Histograms("request_seconds", "From arrival to the answer.");
  Family<Histogram>& phase_seconds = Histograms("phase_seconds", "The phases of successful runs.");
  Family<Counter>& steps = Counters("steps_total", "The steps of successful runs.");
  Family<Counter>& step_seconds = Counters("step_seconds_total", "The steps' time on the device.");
  Family<Counter>& step_flops = Counters("step_flops_total", "The steps' arithmetic operations.");
  Family<Counter>& step_bytes =
      Counters("step_bytes_total", "The least that the steps moved through the device's memory.");
  Family<Counter>& program_runs =
      Counters("program_runs_total", "Successful calls and loop rounds of stored programs.");
  Counter& replayed_runs = program_runs.Add({{"launch", "graph"}});
  Counter& plain_runs = program_runs.Add({{"launch", "steps"}});
  Counter& loop_rounds = Counters("loop_rounds_total", "The rounds that loops have run.").Add({});
  Histogram& batch_calls = Histograms("batch_calls", "For each call, the calls in its batch.")
                               .Add({}, PowersOfTwo(engine.limits().batch_calls));
  Histogram& batch_rows = Histograms("batch_rows", "For each call, the rows in its batch.")
                              .Add({}, PowersOfTwo(engine.limits().batch_rows));

  SeriesCache<std::tuple<StatusCode, std::string_view, std::string_view>, RequestSeries> by_request;
  SeriesCache<std::string_view, PhaseSeries> by_op;
  SeriesCache<const Kernel*, StepSeries> by_kernel;

  std::unique_ptr<HttpServer> http;
};

Metrics::Metrics(const engine::Engine& engine) : state_(std::make_unique<State>(engine)) {}

// Scrapes end first, since they use this object.
Metrics::~Metrics() { state_->http = nullptr; }

Result<int> Metrics::Expose(const std::string& address) {
  const auto answer = [this, state = state_.get()](std::string_view path) -> HttpReply {
    if (path == "/metrics")
      return {.type = "text/plain; version=0.0.4; charset=utf-8", .body = Text()};
    if (path == "/healthz") return ProbeReply(state->engine.health().ok());
    if (path == "/readyz") return ProbeReply(state->Ready());
    return {.code = 404, .body = "this port serves /metrics, /healthz and /readyz\n"};
  };
  Result<std::unique_ptr<HttpServer>> http = HttpServer::Start(address, answer);
  KS_RETURN_IF_ERROR(http.status().WithContext("cannot serve metrics on " + Quote(address)));
  state_->http = *std::move(http);
  return state_->http->port();
}

std::string Metrics::Text() const {
  std::vector<prometheus::MetricFamily> families = state_->registry.Collect();
  state_->gauges.Collect({.ready = state_->Ready(), .restarts = state_->restarts}, families);
  return prometheus::TextSerializer().Serialize(families);
}

void Metrics::set_restarts(int restarts) { state_->restarts = restarts; }

void Metrics::set_readiness(std::function<Status()> check) {
  const absl::MutexLock lock(&state_->readiness_mutex);
  state_->readiness = std::move(check);
}

void Metrics::CountRequest(std::string_view rpc, std::string_view op, StatusCode code,
                           double seconds) {
  const RequestSeries& series = state_->by_request.Find({code, rpc, op}, [&] {
    return RequestSeries{
        state_->requests.Add({{"rpc", std::string(rpc)},
                              {"op", std::string(op)},
                              {"status", std::string(StatusCodeName(code))}}),
        state_->request_seconds.Add({{"rpc", std::string(rpc)}}, SecondsBuckets())};
  });
  series.count.Increment();
  series.seconds.Observe(seconds);
}

void Metrics::ObserveRun(std::string_view op, const engine::RunResult& result) {
  const PhaseSeries& phases = state_->by_op.Find(op, [&] {
    const auto add = [&](const char* phase) -> Histogram& {
      return state_->phase_seconds.Add({{"op", std::string(op)}, {"phase", phase}},
                                       SecondsBuckets());
    };
    return PhaseSeries{add("queue"), add("upload"), add("kernel"), add("download"), add("total")};
  });
  phases.queue.Observe(result.timing.queue_us * 1e-6);
  phases.upload.Observe(result.timing.upload_us * 1e-6);
  phases.kernel.Observe(result.timing.kernel_us * 1e-6);
  phases.download.Observe(result.timing.download_us * 1e-6);
  phases.total.Observe(result.timing.total_us * 1e-6);

  const auto count = [&](const Kernel& kernel, int64_t steps, double micros, const Cost& cost) {
    const StepSeries& series = state_->by_kernel.Find(&kernel, [&] {
      const prometheus::Labels labels = {{"op", kernel.op}, {"kernel", kernel.name}};
      return StepSeries{state_->steps.Add(labels), state_->step_seconds.Add(labels),
                        state_->step_flops.Add(labels), state_->step_bytes.Add(labels)};
    });
    series.count.Increment(static_cast<double>(steps));
    series.seconds.Increment(micros * 1e-6);
    series.flops.Increment(cost.flops);
    series.bytes.Increment(cost.bytes);
  };
  if (result.program) {
    // It is timed whole, so its steps count together.
    const engine::Timing& timing = result.timing;
    count(state_->program, result.program->steps, timing.kernel_us * timing.batch_share(),
          result.program->cost);
    (result.replayed ? state_->replayed_runs : state_->plain_runs).Increment();
    if (timing.batch_calls == 0) return;
    state_->batch_calls.Observe(static_cast<double>(timing.batch_calls));
    state_->batch_rows.Observe(static_cast<double>(timing.batch_rows));
    return;
  }
  for (const engine::StepResult& step : result.steps) {
    count(*step.kernel, 1, step.kernel_us, step.cost);
  }
}

void Metrics::ObserveRound(const engine::RunResult& result) {
  ObserveRun(state_->program.op, result);
  state_->loop_rounds.Increment();
}

}  // namespace kernelserve::metrics
