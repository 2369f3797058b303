// The server as one call, for the `kernelserve serve` command.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernelserve/status.h"
#include "kernelserve/tensor.h"
#include "server/engine/common/limits.h"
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

struct ServeOptions {
  // With 0 threads, the network gets half of the cores, from 2 to 8. It takes fewer connections if
  // the process may not open twice as many files.
  rpc::RpcOptions network = {.listen = "127.0.0.1:50051", .threads = 0};
  // `host_bytes` covers gRPC's buffers too, and is shared out by each worker.
  engine::Limits limits;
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
  // Model folders, or folders of them, which every worker loads likewise.
  std::vector<std::string> models;
  // How often in a row a device's worker is replaced before that counts as a crash loop.
  int max_restarts = 5;

  // Allows listening beyond loopback without authentication.
  bool insecure = false;

  LogFormat log_format = LogFormat::kText;
  LoggedCalls log_calls = LoggedCalls::kErrors;

  // Requests that run on the device at once.
  int streams = 3;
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
