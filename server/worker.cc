#include "server/worker.h"

#include <absl/strings/str_join.h>
#include <absl/time/clock.h>
#include <fcntl.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iomanip>
#include <sstream>
#include <thread>

#include "kernels/backends/open_device.h"
#include "kernels/backends/startup_check.h"
#include "kernels/plugin/loader.h"
#include "proto/wire_channel.h"
#include "server/crash.h"
#include "server/engine/engine.h"
#include "server/engine/preload.h"
#include "server/metrics/metrics.h"
#include "server/models/stored_model.h"
#include "server/rpc/address.h"
#include "server/rpc/rpc_server.h"
#include "server/signals.h"

namespace kernelserve {
namespace {

// Beyond shutdown_seconds: for the last answers to leave, and for kernels to end.
constexpr double kExitMarginSeconds = 5;
// After a fault: for the calls that it has failed to be answered, and then for everything.
constexpr double kFaultGraceSeconds = 1;
constexpr double kFaultExitSeconds = 3;

int HalfTheCores() {
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 2, 8);
}

// Without destructors, which would wait for the device.
[[noreturn]] void ExitAtOnce() {
  FlushLog();
  std::_Exit(EXIT_FAILURE);
}

void ExitAfter(double seconds) {
  std::thread([seconds] {
    absl::SleepFor(absl::Seconds(seconds));
    Log(LogLevel::kError, "failed", "the device is still busy; exiting without waiting for it");
    ExitAtOnce();
  }).detach();
}

void AttachToSupervisor(const Assignment& assignment) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != assignment.supervisor) std::_Exit(EXIT_FAILURE);  // It died before that.
  prctl(PR_SET_NAME, program_invocation_short_name);                 // It would be "exe".
  fcntl(assignment.report_descriptor, F_SETFD, FD_CLOEXEC);
  fcntl(assignment.log_descriptor, F_SETFD, FD_CLOEXEC);
}

// Each connection takes one, and so does each shared region that is named by a key.
void AllowManyDescriptors() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// With an arena for each thread, each would come to keep the most that it ever held: resident
// memory would creep up for hours, and uploads would keep touching fresh pages.
void ShareArenas() {
#ifdef __GLIBC__
  mallopt(M_ARENA_MAX, 2);  // NOLINT(concurrency-mt-unsafe): it sets one word, under a lock.
#endif
}

void Report(const Assignment& assignment, const std::string& line) {
  dprintf(assignment.report_descriptor, "%s\n", line.c_str());
}

Result<Hardware> Open(const ServeOptions& options, const std::string& name) {
  if (options.open_hardware) return options.open_hardware(name);
  std::string why_no_gpu;
  KS_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenDevice(name, &why_no_gpu));
  if (!why_no_gpu.empty()) {
    Log(LogLevel::kInfo, "no_gpu", "no GPU, so computing on the CPU: " + why_no_gpu);
  }
  return Hardware{std::move(device), &Registry::Global()};
}

// "cuda:0,cuda:1". Only a back end can count its cards, so even this is a worker's job.
Result<std::string> ListGpus(const ServeOptions& options) {
  std::vector<std::string> list;
  std::string reasons;
  for (const Backend backend : {Backend::kCuda, Backend::kHip}) {
    for (int index = 0;; ++index) {
      const std::string name = StrCat(BackendName(backend), ":", index);
      const Status opened = Open(options, name).status();
      if (opened.code() == StatusCode::kNotFound) {
        reasons += "; " + opened.message();
        break;
      }
      KS_RETURN_IF_ERROR(opened.WithContext(name));
      list.push_back(name);
    }
  }
  if (list.empty()) return NotFound("--device all finds no GPU", reasons);
  return absl::StrJoin(list, ",");
}

Status Preload(engine::Engine& engine, const PreloadedTensor& tensor) {
  if (!tensor.unusable.empty()) return engine.store().PreloadUnusable(tensor.name, tensor.unusable);
  KS_ASSIGN_OR_RETURN(const PreloadedTensor::Content content, tensor.read());
  return engine::Preload(engine, tensor.name, {content.spec, content.bytes.get()});
}

void WarnIfExposed(const ServeOptions& options, const std::string& address) {
  if (address.empty() || Address::Parse(address)->IsLoopback()) return;
  if (!options.network.security.authenticates()) {
    Log(LogLevel::kWarning, "insecure",
        StrCat("there is no authentication, so whoever can reach ", address, " can use it"));
  } else if (options.network.security.tls_cert.empty()) {
    Log(LogLevel::kWarning, "insecure", "there is no TLS, so tokens are readable on the network");
  }
}

class Worker {
 public:
  Worker(ServeOptions options, const Assignment& assignment)
      : options_(std::move(options)), assignment_(assignment), ports_(assignment.ports) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  ~Worker() {
    if (crash::Signal() != 0) {
      FlushLog();
      crash::Proceed();
    }
    if (faulted_) ExitAtOnce();
    if (metrics_) metrics_->set_readiness(nullptr);
  }

  Status Run() {
    wire::TuneAllocator();
    ShareArenas();
    AllowManyDescriptors();
    KS_RETURN_IF_ERROR(StartEngine());
    // Before preloading, so that a liveness probe passes while that lasts.
    KS_RETURN_IF_ERROR(StartMetrics());
    KS_RETURN_IF_ERROR(PreloadAll());
    KS_RETURN_IF_ERROR(LoadModels());
    if (signals::StopRequested()) return {};
    KS_RETURN_IF_ERROR(Listen());
    crash::Delay();
    Announce();
    while (!HasFailed() && !signals::StopRequested()) signals::Wait();
    Stop();
    return {};
  }

 private:
  Status StartEngine() {
    KS_ASSIGN_OR_RETURN(Hardware hardware, Open(options_, options_.device));
    LeaveOutFailedKernels(hardware.device->info());
    KS_RETURN_IF_ERROR(LoadPlugins(options_.plugins));
    engine::Limits limits = options_.limits;
    limits.upload_idle_seconds = options_.network.stall_seconds;
    limits.ShareOutHost(options_.limits.host_bytes);
    KS_ASSIGN_OR_RETURN(engine_, engine::Engine::Create(
                                     std::move(hardware.device), *hardware.registry,
                                     {.limits = limits,
                                      .streams = options_.streams,
                                      .transfer_streams = HalfTheCores(),
                                      .on_fault = [this](const Status& fault) { Fault(fault); }}));
    return {};
  }

  // Only a device's first worker checks, so that a restart stays quick.
  void LeaveOutFailedKernels(const DeviceInfo& device) {
    Registry& registry = Registry::Global();
    for (const std::string& kernel : UntriedKernels(registry, device)) {
      if (assignment_.restarts > 0 || signals::StopRequested()) break;
      const Status passed = CheckKernel(kernel, device, {.cancelled = signals::StopRequested});
      if (passed.ok()) continue;
      Log(LogLevel::kWarning, "left_out",
          StrCat(kernel, " is left out, since it did not pass its cases on ", device.name, ": ",
                 passed.message()));
      left_out_ += kernel + " ";
    }
    std::istringstream names(left_out_);
    for (std::string kernel; names >> kernel;) registry.LeaveOut(kernel);
  }

  void NoticeCrash() {
    if (const int signal = crash::Signal(); signal != 0 && !faulted_) {
      engine_->Fail(Internal("the server crashed with signal ", signal));
    }
  }

  bool HasFailed() {
    NoticeCrash();
    return faulted_;
  }

  // On any thread.
  void Fault(const Status& fault) {
    Log(LogLevel::kError, "fault", "not serving after a fault " + fault.message());
    faulted_ = true;
    signals::Wake();
    ExitAfter(kFaultExitSeconds);
  }

  Status StartMetrics() {
    metrics_ = std::make_unique<metrics::Metrics>(*engine_);
    metrics_->set_restarts(assignment_.restarts);
    if (options_.metrics_listen.empty()) return {};
    KS_ASSIGN_OR_RETURN(ports_.metrics, metrics_->Expose(options_.metrics_listen));
    return {};
  }

  // A signal ends it early.
  Status PreloadAll() {
    if (!options_.open_preloads) return {};
    KS_ASSIGN_OR_RETURN(std::vector<PreloadedTensor> tensors, options_.open_preloads());
    for (PreloadedTensor& next : tensors) {
      if (signals::StopRequested()) return {};
      const PreloadedTensor tensor = std::move(next);  // So that a file closes after its last one.
      KS_RETURN_IF_ERROR(
          Preload(*engine_, tensor).WithContext("cannot preload " + Quote(tensor.name)));
    }
    Log(LogLevel::kInfo, "preloaded",
        StrCat("preloaded ", engine_->usage().store.tensors, " tensors, in ",
               engine_->usage().memory.resident_bytes >> 20, " MiB"));
    return {};
  }

  // A folder that was spoilt after the first start must not take the other models down with it.
  Status LoadModels() {
    const auto warn = [](const std::string& text) { Log(LogLevel::kWarning, "no_model", text); };
    const auto note = [](const std::string& text) {
      Log(LogLevel::kInfo, "note", "note: " + text);
    };
    KS_ASSIGN_OR_RETURN(const auto folders, models::FindModels(options_.models, warn));
    for (const models::ModelFolder& model : folders) {
      if (signals::StopRequested()) return {};
      Result<models::ModelSignature> loaded = models::LoadModel(*engine_, model, note);
      Status status = loaded.status();
      if (status.ok()) {
        models_.emplace(model.name, *std::move(loaded));
        Log(LogLevel::kInfo, "model", "loaded the model " + Quote(model.name));
      } else if (assignment_.restarts > 0 && status.code() == StatusCode::kInvalidArgument) {
        Log(LogLevel::kError, "no_model", status.message());
      } else {
        return status;
      }
    }
    return {};
  }

  Status Listen() {
    rpc::RpcOptions rpc = options_.network;
    rpc.models = std::move(models_);
    if (rpc.threads == 0) rpc.threads = HalfTheCores();
    // The other half of the descriptors is for regions.
    rpc.connections =
        static_cast<int>(std::min<int64_t>(rpc.connections, sysconf(_SC_OPEN_MAX) / 2));
    if (options_.log_calls != LoggedCalls::kNone) {
      rpc.on_answer = std::bind_front(LogCall, options_.log_calls);
    }
    rpc.on_warning = [](const std::string& text) { LogBulk(LogLevel::kWarning, "warning", text); };
    KS_ASSIGN_OR_RETURN(server_, rpc::RpcServer::Start(*engine_, *metrics_, rpc));
    ports_.rpc = server_->port();
    metrics_->set_readiness([this] { return server_->health(); });
    return {};
  }

  void Announce() const {
    Assignment bound = assignment_;
    bound.ports = ports_;
    const ServeOptions at = bound.Narrow(options_);
    const std::string& listen = at.network.listen;
    const std::string socket =
        options_.network.socket.empty() ? "" : "unix:" + options_.network.socket;
    WarnIfExposed(options_, listen);
    Log(LogLevel::kInfo, "serving",
        StrCat("serving on ", listen, listen.empty() || socket.empty() ? "" : " and ", socket,
               " with ", engine_->device().id, " (", engine_->device().name, "), ",
               engine_->limits().device_bytes >> 20, " MiB for tensors; metrics ",
               at.metrics_listen.empty() ? "off" : "on http://" + at.metrics_listen + "/metrics"));
    Report(assignment_, StrCat(ports_.rpc, " ", ports_.metrics, " ", engine_->device().id, " ",
                               std::quoted(left_out_)));
  }

  // Balancers notice, and send their calls elsewhere, before any is refused.
  void Drain() {
    server_->AnnounceStop();
    const auto end = engine::Clock::now() + engine::FromSeconds(options_.drain_seconds);
    while (!HasFailed() && engine::Clock::now() < end) {
      signals::WaitAtMost(engine::ToMicros(end - engine::Clock::now()) / 1e6);
    }
  }

  void Stop() {
    if (!faulted_) {
      Log(LogLevel::kInfo, "stopping", "shutting down");
      ExitAfter(ExitSeconds(options_));
      Drain();
    }
    server_->StopServing(faulted_ ? kFaultGraceSeconds : options_.shutdown_seconds,
                         [this] { NoticeCrash(); });
    if (!faulted_) server_->Shutdown(0);
  }

  const ServeOptions options_;
  const Assignment& assignment_;
  Ports ports_;
  std::string left_out_ = assignment_.left_out;
  models::ModelSignatures models_;
  std::atomic<bool> faulted_ = false;
  std::unique_ptr<engine::Engine> engine_;
  std::unique_ptr<metrics::Metrics> metrics_;
  std::unique_ptr<rpc::RpcServer> server_;
};

}  // namespace

Status RunWorker(const ServeOptions& options, const Assignment& assignment) {
  AttachToSupervisor(assignment);
  ConfigureLog({.format = options.log_format,
                .device = assignment.count > 1 ? assignment.device : "",
                .descriptor = assignment.log_descriptor});
  if (assignment.device != kAllDevices) return Worker(assignment.Narrow(options), assignment).Run();
  KS_ASSIGN_OR_RETURN(const std::string gpus, ListGpus(options));
  Report(assignment, gpus);
  return {};
}

double ExitSeconds(const ServeOptions& options) {
  return options.drain_seconds + options.shutdown_seconds + kExitMarginSeconds;
}

}  // namespace kernelserve
