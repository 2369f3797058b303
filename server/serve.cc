#include "server/serve.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>

#include "kernels/backends/open_device.h"
#include "proto/wire_channel.h"
#include "server/address.h"
#include "server/engine/engine.h"
#include "server/engine/guarded.h"
#include "server/engine/preload.h"
#include "server/metrics/metrics.h"
#include "server/rpc/rpc_server.h"
#include "server/stop_signal.h"

namespace kernelserve {
namespace {

// Beyond shutdown_seconds: for the last answers to leave, and for kernels to end.
constexpr double kExitMarginSeconds = 5;

template <typename T>
Status CheckRange(std::string_view name, T value, T least, T most) {
  if (value >= least && value <= most) return {};
  return InvalidArgument(name, " is ", value, "; expected ", least, " to ", most);
}

Status CheckListeners(const ServeOptions& options) {
  if (!options.metrics_listen.empty()) {
    KS_RETURN_IF_ERROR(
        Address::Parse(options.metrics_listen).status().WithContext("--metrics-listen"));
  }
  if (options.listen.empty()) {
    return options.socket.empty() ? InvalidArgument("--listen off needs a --socket") : Status();
  }
  const Result<Address> address = Address::Parse(options.listen);
  KS_RETURN_IF_ERROR(address.status().WithContext("--listen"));
  if (address->IsLoopback() || options.security.authenticates() || options.insecure) return {};
  return InvalidArgument("refusing to listen on ", options.listen,
                         ", beyond loopback, without authentication; give --tokens or "
                         "--tls-client-ca, or --insecure to let in whoever can reach it");
}

Status Validate(const ServeOptions& options) {
  constexpr int64_t kMostBytes = int64_t{1} << 50;
  constexpr double kMostSeconds = 1e9;
  KS_RETURN_IF_ERROR(CheckListeners(options));
  for (const Status& status :
       {CheckRange<int64_t>("--device-bytes", options.device_bytes, 0, kMostBytes),
        CheckRange<int64_t>("--host-bytes", options.host_bytes, 1 << 20, kMostBytes),
        CheckRange<int64_t>("--session-bytes", options.session_bytes, 0, kMostBytes),
        CheckRange<int64_t>("--shared-bytes", options.shared_bytes, 0, kMostBytes),
        CheckRange("--watchdog-seconds", options.watchdog_seconds, 0.0, kMostSeconds),
        CheckRange("--streams", options.streams, 1, 64),
        CheckRange("--rpc-threads", options.rpc_threads, 0, 256),
        CheckRange("--request-seconds", options.request_seconds, 1e-6, kMostSeconds),
        CheckRange("--session-idle-seconds", options.session_idle_seconds, 1e-3, kMostSeconds),
        CheckRange("--stall-seconds", options.stall_seconds, 1e-3, kMostSeconds),
        CheckRange("--shutdown-seconds", options.shutdown_seconds, 0.0, kMostSeconds)}) {
    KS_RETURN_IF_ERROR(status);
  }
  return {};
}

int HalfTheCores() {
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 2, 8);
}

Result<std::unique_ptr<engine::Engine>> StartEngine(const ServeOptions& options) {
  std::string why_no_gpu;
  KS_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenDevice(options.device, &why_no_gpu));
  if (!why_no_gpu.empty())
    Log(LogLevel::kInfo, "no_gpu", "no GPU, so computing on the CPU: " + why_no_gpu);
  return engine::Engine::Create(std::move(device), Registry::Global(),
                                {.limits = {.device_bytes = options.device_bytes,
                                            .host_bytes = options.host_bytes,
                                            .session_bytes = options.session_bytes,
                                            .shared_bytes = options.shared_bytes,
                                            .request_seconds = options.request_seconds,
                                            .watchdog_seconds = options.watchdog_seconds,
                                            .session_idle_seconds = options.session_idle_seconds,
                                            .upload_idle_seconds = options.stall_seconds},
                                 .streams = options.streams,
                                 .transfer_streams = HalfTheCores(),
                                 .on_fault = [](const Status& fault) {
                                   Log(LogLevel::kError, "fault",
                                       "not serving: the device failed " + fault.message());
                                 }});
}

Status Preload(engine::Engine& engine, const PreloadedTensor& tensor) {
  KS_ASSIGN_OR_RETURN(const PreloadedTensor::Content content, tensor.read());
  return engine::Preload(engine, tensor.name, {content.spec, content.bytes.get()});
}

// Owns the list, so that its files are closed once it returns. A signal ends it early.
Status PreloadAll(engine::Engine& engine, std::vector<PreloadedTensor> tensors) {
  if (tensors.empty()) return {};
  for (PreloadedTensor& next : tensors) {
    if (StopSignal::Came()) return {};
    const PreloadedTensor tensor = std::move(next);
    KS_RETURN_IF_ERROR(Preload(engine, tensor).WithContext("cannot preload " + Quote(tensor.name)));
  }
  Log(LogLevel::kInfo, "preloaded",
      StrCat("preloaded ", tensors.size(), " tensors, in ",
             engine.usage().memory.resident_bytes >> 20, " MiB"));
  return {};
}

// Renamed into place, so that a reader never sees half of it.
Status WriteReadyFile(const std::string& path, std::string_view content) {
  const std::string partial = path + ".partial";
  std::ofstream file(partial);
  file << content;
  file.close();
  if (file && std::rename(partial.c_str(), path.c_str()) == 0) return {};
  std::ignore = std::remove(partial.c_str());
  return FailedPrecondition("cannot write the ready file ", Quote(path));
}

void LogCall(const rpc::CallRecord& call) {
  const bool our_fault = call.status.code() == StatusCode::kInternal;
  const LogLevel failure = our_fault ? LogLevel::kError : LogLevel::kWarning;
  LogBulk(call.status.ok() ? LogLevel::kInfo : failure, "call", "call",
          {{"rpc", call.rpc},
           {"op", call.op},
           {"code", StatusCodeName(call.status.code())},
           {"seconds", call.seconds},
           {"request_id", call.request_id},
           {"trace_id", call.trace_id},
           {"span_id", call.span_id},
           {"identity", call.identity},
           {"peer", call.peer},
           {"error", call.status.message()}});
}

std::function<void(const rpc::CallRecord&)> CallLogger(LoggedCalls which) {
  if (which == LoggedCalls::kNone) return nullptr;
  return [which](const rpc::CallRecord& call) {
    if (which == LoggedCalls::kAll || !call.status.ok()) LogCall(call);
  };
}

void WarnIfExposed(const ServeOptions& options, const std::string& address) {
  if (address.empty() || Address::Parse(address)->IsLoopback()) return;
  if (!options.security.authenticates()) {
    Log(LogLevel::kWarning, "insecure",
        StrCat("there is no authentication, so whoever can reach ", address, " can use it"));
  } else if (options.security.tls_cert.empty()) {
    Log(LogLevel::kWarning, "insecure", "there is no TLS, so tokens are readable on the network");
  }
}

Status ServeUntilStopped(ServeOptions& options) {
  const StopSignal stop_signal;
  std::jthread exit_guard;  // Outlives everything that could wait for the device.
  wire::TuneAllocator();
  KS_ASSIGN_OR_RETURN(const std::unique_ptr<engine::Engine> engine, StartEngine(options));
  KS_RETURN_IF_ERROR(PreloadAll(*engine, std::move(options.preload)));
  if (StopSignal::Came()) return {};
  metrics::Metrics metrics(*engine);
  KS_ASSIGN_OR_RETURN(
      const std::unique_ptr<rpc::RpcServer> server,
      rpc::RpcServer::Start(
          *engine, metrics,
          {.listen = options.listen,
           .socket = options.socket,
           .socket_mode = options.socket_mode,
           .share_over_network = options.share_over_network,
           .security = options.security,
           .threads = options.rpc_threads > 0 ? options.rpc_threads : HalfTheCores(),
           .stall_seconds = options.stall_seconds,
           .on_answer = CallLogger(options.log_calls)}));
  const std::string address =
      options.listen.empty() ? "" : Address::Parse(options.listen)->WithPort(server->port());
  std::string metrics_address;
  if (!options.metrics_listen.empty()) {
    KS_ASSIGN_OR_RETURN(const int port, metrics.Expose(options.metrics_listen));
    metrics_address = Address::Parse(options.metrics_listen)->WithPort(port);
  }

  WarnIfExposed(options, address);
  Log(LogLevel::kInfo, "serving",
      StrCat("serving on ", address.empty() ? "unix:" + options.socket : address, " with ",
             engine->device().id, " (", engine->device().name, "), ",
             engine->limits().device_bytes >> 20, " MiB for tensors; metrics ",
             metrics_address.empty() ? "off" : StrCat("on http://", metrics_address, "/metrics")));
  if (!options.ready_file.empty()) {
    const std::array<Field, 4> fields = {{{"listen", address},
                                          {"metrics", metrics_address},
                                          {"socket", options.socket},
                                          {"pid", int64_t{getpid()}}}};
    KS_RETURN_IF_ERROR(WriteReadyFile(options.ready_file, JsonLine(fields)));
  }

  StopSignal::Wait();
  Log(LogLevel::kInfo, "stopping", "shutting down");
  exit_guard = ExitUnlessDoneWithin(options.shutdown_seconds + kExitMarginSeconds);
  server->Shutdown(options.shutdown_seconds);
  return {};
}

}  // namespace

Status Serve(ServeOptions options) {
  KS_RETURN_IF_ERROR(Validate(options));
  ConfigureLog(options.log_format);
  const Status status = engine::Guarded([&] { return ServeUntilStopped(options); });
  FlushLog();
  return status;
}

}  // namespace kernelserve
