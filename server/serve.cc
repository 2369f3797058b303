#include "server/serve.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <optional>

#include "kernels/backends/open_device.h"
#include "proto/wire_channel.h"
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

template <typename... Parts>
void Log(const Parts&... parts) {
  std::cerr << StrCat("kernelserve: ", parts..., "\n");
}

std::string HostOf(const std::string& address) { return address.substr(0, address.rfind(':')); }

bool IsLoopback(const std::string& host) {
  return host == "localhost" || host == "[::1]" || host.starts_with("127.");
}

Status CheckAddress(std::string_view name, const std::string& address) {
  const std::string host = HostOf(address);
  const bool plain_host = !host.empty() && std::ranges::all_of(host, [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view(".-_:[]").find(static_cast<char>(c)) != std::string_view::npos;
  });
  if (plain_host && host.size() < address.size()) {
    const std::string_view digits = std::string_view(address).substr(host.size() + 1);
    uint16_t port = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), port);
    if (error == std::errc() && end == digits.end()) return {};
  }
  return InvalidArgument(name, " is ", Quote(address),
                         "; expected HOST:PORT, as in 127.0.0.1:50051");
}

template <typename T>
Status CheckRange(std::string_view name, T value, T least, T most) {
  if (value >= least && value <= most) return {};
  return InvalidArgument(name, " is ", value, "; expected ", least, " to ", most);
}

Status Validate(const ServeOptions& options) {
  constexpr int64_t kMostBytes = int64_t{1} << 50;
  constexpr double kMostSeconds = 1e9;
  KS_RETURN_IF_ERROR(CheckAddress("listen", options.listen));
  if (!options.metrics_listen.empty()) {
    KS_RETURN_IF_ERROR(CheckAddress("metrics_listen", options.metrics_listen));
  }
  for (const Status& status :
       {CheckRange<int64_t>("device_bytes", options.device_bytes, 0, kMostBytes),
        CheckRange<int64_t>("host_bytes", options.host_bytes, 1 << 20, kMostBytes),
        CheckRange<int64_t>("session_bytes", options.session_bytes, 0, kMostBytes),
        CheckRange("streams", options.streams, 1, 64),
        CheckRange("rpc_threads", options.rpc_threads, 0, 256),
        CheckRange("request_seconds", options.request_seconds, 1e-6, kMostSeconds),
        CheckRange("session_idle_seconds", options.session_idle_seconds, 1e-3, kMostSeconds),
        CheckRange("stall_seconds", options.stall_seconds, 1e-3, kMostSeconds),
        CheckRange("shutdown_seconds", options.shutdown_seconds, 0.0, kMostSeconds)}) {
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
  if (!why_no_gpu.empty()) Log("no GPU, so computing on the CPU: ", why_no_gpu);
  return engine::Engine::Create(std::move(device), Registry::Global(),
                                {.limits = {.device_bytes = options.device_bytes,
                                            .host_bytes = options.host_bytes,
                                            .session_bytes = options.session_bytes,
                                            .request_seconds = options.request_seconds,
                                            .session_idle_seconds = options.session_idle_seconds,
                                            .upload_idle_seconds = options.stall_seconds},
                                 .streams = options.streams,
                                 .transfer_streams = HalfTheCores(),
                                 .on_fault = [](const Status& fault) {
                                   Log("not serving: the device failed ", fault.message());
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
  Log("preloaded ", tensors.size(), " tensors, in ", engine.usage().memory.resident_bytes >> 20,
      " MiB");
  return {};
}

// Renamed into place, so that a reader never sees half of it. The addresses are checked, and need
// no escaping.
Status WriteReadyFile(const std::string& path, std::string_view listen, std::string_view metrics) {
  const std::string partial = path + ".partial";
  std::ofstream file(partial);
  file << R"({"listen":")" << listen << R"(","metrics":")" << metrics << "\"}\n";
  file.close();
  if (file && std::rename(partial.c_str(), path.c_str()) == 0) return {};
  std::ignore = std::remove(partial.c_str());
  return FailedPrecondition("cannot write the ready file ", Quote(path));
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
           .threads = options.rpc_threads > 0 ? options.rpc_threads : HalfTheCores(),
           .stall_seconds = options.stall_seconds}));
  const std::string address = StrCat(HostOf(options.listen), ":", server->port());
  std::string metrics_address;
  if (!options.metrics_listen.empty()) {
    KS_ASSIGN_OR_RETURN(const int port, metrics.Expose(options.metrics_listen));
    metrics_address = StrCat(HostOf(options.metrics_listen), ":", port);
  }

  if (!IsLoopback(HostOf(address))) {
    Log("warning: there is no authentication, so whoever can reach ", address, " can use it");
  }
  Log("serving on ", address, " with ", engine->device().id, " (", engine->device().name, "), ",
      engine->limits().device_bytes >> 20, " MiB for tensors; metrics ",
      metrics_address.empty() ? "off" : StrCat("on http://", metrics_address, "/metrics"));
  if (!options.ready_file.empty()) {
    KS_RETURN_IF_ERROR(WriteReadyFile(options.ready_file, address, metrics_address));
  }

  StopSignal::Wait();
  Log("shutting down");
  exit_guard = ExitUnlessDoneWithin(options.shutdown_seconds + kExitMarginSeconds);
  server->Shutdown(options.shutdown_seconds);
  return {};
}

}  // namespace

Status Serve(ServeOptions options) {
  KS_RETURN_IF_ERROR(Validate(options));
  return engine::Guarded([&] { return ServeUntilStopped(options); });
}

}  // namespace kernelserve
