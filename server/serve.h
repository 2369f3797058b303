// The server as one call, for the `kernelserve serve` command.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernelserve/status.h"
#include "kernelserve/tensor.h"
#include "server/log.h"
#include "server/rpc/options.h"

namespace kernelserve {

class Device;
class Registry;

// What a worker computes with. The registry lives as long as the process.
struct Hardware {
  std::shared_ptr<Device> device;
  const Registry* registry = nullptr;
};

// A tensor that every session can use by name, and none can change or release.
struct PreloadedTensor {
  struct Content {
    TensorSpec spec;
    std::shared_ptr<const void> bytes;
  };

  std::string name;
  // Called once. Each content is dropped before the next is read.
  std::function<Result<Content>()> read;
  // If not empty, says why the tensor cannot be loaded. It is never read, and using it is an error.
  std::string unusable = {};
};

enum class LoggedCalls : uint8_t { kNone, kErrors, kAll };

struct ServeOptions {
  // HOST:PORT. Port 0 picks a free one. Empty for the Unix socket alone.
  std::string listen = "127.0.0.1:50051";
  // The path of a Unix socket. Empty for none.
  std::string socket;
  unsigned socket_mode = 0600;
  // HOST:PORT of /metrics. Empty turns it off.
  std::string metrics_listen = "127.0.0.1:9400";
  // "auto", "all", or a list with commas of "cpu", "cuda:N" and "hip:N". Each device has a worker
  // process, and ports of its own.
  std::string device = "auto";
  // By default, OpenDevice and the global registry. NOT_FOUND means that there is no such device.
  std::function<Result<Hardware>(const std::string& device)> open_hardware;
  // Once the server is serving, this file appears with a line of JSON for each device.
  std::string ready_file;
  // Shared libraries that add operators and kernels to the global registry.
  std::vector<std::string> plugins;
  // Every worker calls it, and has these tensors on its device before it listens.
  std::function<Result<std::vector<PreloadedTensor>>()> open_preloads;
  // How often in a row a device's worker is replaced before that counts as a crash loop.
  int max_restarts = 5;

  rpc::SecurityOptions security;
  // Allows listening beyond loopback without authentication.
  bool insecure = false;
  // Lets callers that are not on the Unix socket use shared regions.
  bool share_over_network = false;

  LogFormat log_format = LogFormat::kText;
  LoggedCalls log_calls = LoggedCalls::kErrors;

  // Device memory for resident tensors, packed weights and running requests together. 0 means
  // 90% of what is free on a GPU, and 60% on the CPU.
  int64_t device_bytes = 0;
  // Host memory for requests and replies, gRPC's buffers included.
  int64_t host_bytes = int64_t{1} << 30;
  // The resident tensors of one session. 0 means all of device_bytes.
  int64_t session_bytes = 0;
  // All shared regions that are mapped and pinned.
  int64_t shared_bytes = int64_t{32} << 30;

  // Requests that run on the device at once.
  int streams = 3;
  // Threads that serve the network. 0 means half of the cores, from 2 to 8.
  int rpc_threads = 0;
  // Over TCP. Fewer if the process may not open twice as many files.
  int max_connections = 4096;

  // A request whose estimated time on the device is longer is refused.
  double request_seconds = 60;
  // A request that overruns a multiple of its estimate by this long has hung. 0 never says so.
  double watchdog_seconds = 30;
  // A session without a call for this long ends, and its tensors are released.
  double session_idle_seconds = 1800;
  // A transfer that makes no progress for this long is dropped.
  double stall_seconds = 60;
  // After SIGTERM or SIGINT, how long the server says that it is not ready, but still takes calls.
  double drain_seconds = 0;
  // After that, how long accepted calls have to finish.
  double shutdown_seconds = 20;
};

// Serves until SIGTERM or SIGINT, then answers the calls that it has accepted. Logs to stderr,
// errors included, and returns the exit status. Each worker is this program, run again with `argv`,
// which must bring it back here with the same options.
int Serve(const ServeOptions& options, char** argv);

}  // namespace kernelserve
