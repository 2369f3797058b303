#include "server/serve.h"

#include <fcntl.h>
#include <unistd.h>

#include "server/engine/common/catch_exceptions.h"
#include "server/rpc/address.h"
#include "server/signals.h"
#include "server/supervisor.h"
#include "server/worker.h"

namespace kernelserve {
namespace {

template <typename T>
Status CheckRange(std::string_view name, T value, T least, T most) {
  if (value >= least && value <= most) return {};
  return InvalidArgument(name, " is ", value, "; expected ", least, " to ", most);
}

Status CheckListeners(const ServeOptions& options) {
  const rpc::RpcOptions& network = options.network;
  if (!options.metrics_listen.empty()) {
    KS_RETURN_IF_ERROR(
        Address::Parse(options.metrics_listen).status().WithContext("--metrics-listen"));
  }
  if (network.listen.empty()) {
    return network.socket.empty()
               ? InvalidArgument("--listen is off or empty, and there is no --socket")
               : Status();
  }
  const Result<Address> address = Address::Parse(network.listen);
  KS_RETURN_IF_ERROR(address.status().WithContext("--listen"));
  if (address->IsLoopback() || network.security.authenticates() || options.insecure) return {};
  return InvalidArgument("refusing to listen on ", network.listen,
                         ", beyond loopback, without authentication; give --tokens or "
                         "--tls-client-ca, or --insecure to let in whoever can reach it");
}

Status Validate(const ServeOptions& options) {
  constexpr int64_t kMostBytes = int64_t{1} << 50;
  constexpr double kMostSeconds = 1e9;
  const engine::Limits& limits = options.limits;
  KS_RETURN_IF_ERROR(CheckListeners(options));
  for (const Status& status :
       {CheckRange<int64_t>("--device-bytes", limits.device_bytes, 0, kMostBytes),
        CheckRange<int64_t>("--host-bytes", limits.host_bytes, 64 << 20, kMostBytes),
        CheckRange("--max-connections", options.network.connections, 1, 1 << 20),
        CheckRange<int64_t>("--session-bytes", limits.session_bytes, 0, kMostBytes),
        CheckRange<int64_t>("--shared-bytes", limits.shared_bytes, 0, kMostBytes),
        CheckRange("--watchdog-seconds", limits.watchdog_seconds, 0.0, kMostSeconds),
        CheckRange("--max-restarts", options.max_restarts, 0, 1'000'000),
        CheckRange("--streams", options.streams, 1, 64),
        CheckRange("--rpc-threads", options.network.threads, 0, 256),
        CheckRange("--request-seconds", limits.request_seconds, 1e-6, kMostSeconds),
        CheckRange("--session-idle-seconds", limits.session_idle_seconds, 1e-3, kMostSeconds),
        CheckRange("--stall-seconds", options.network.stall_seconds, 1e-3, kMostSeconds),
        CheckRange("--drain-seconds", options.drain_seconds, 0.0, kMostSeconds),
        CheckRange("--shutdown-seconds", options.shutdown_seconds, 0.0, kMostSeconds)}) {
    KS_RETURN_IF_ERROR(status);
  }
  return {};
}

// Otherwise a pipe or a socket could take the place of stderr, and get the log.
void OpenStandardDescriptors() {
  int descriptor = 0;
  while (descriptor >= 0 && descriptor <= STDERR_FILENO) descriptor = open("/dev/null", O_RDWR);
  if (descriptor >= 0) close(descriptor);
}

}  // namespace

int Serve(const ServeOptions& options, char** argv) {
  OpenStandardDescriptors();
  signals::Catch();
  int exit_status = 0;
  const Status status = engine::CatchExceptions([&]() -> Status {
    if (const std::optional<Assignment> assignment = Assignment::Take()) {
      return RunWorker(options, *assignment);
    }
    ConfigureLog({.format = options.log_format});
    KS_RETURN_IF_ERROR(Validate(options));
    KS_ASSIGN_OR_RETURN(exit_status, Supervise(options, argv));
    return {};
  });
  if (!status.ok()) {
    Log(LogLevel::kError, "failed", status.ToString());
    exit_status = status.code() == StatusCode::kInvalidArgument ? 2 : 1;
  }
  FlushLog();
  return exit_status;
}

}  // namespace kernelserve
