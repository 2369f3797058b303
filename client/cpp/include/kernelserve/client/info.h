// What a server offers, and the state that it is in.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernelserve/attrs.h"
#include "kernelserve/tensor.h"

namespace kernelserve::client {

struct InputSchema {
  std::string name;
  std::string doc;
  std::vector<DType> dtypes;
  bool optional = false;
  bool in_place = false;  // The operator changes it, so it must be a ResidentTensor.
};

struct OutputSchema {
  std::string name;
  std::string doc;
  bool on_request = false;  // Computed only when asked for by name.
};

struct AttrSchema {
  std::string name;
  std::string doc;
  std::string type;  // "bool", "int", "float", "string" or "dtype".
  std::optional<AttrValue> default_value;
  std::vector<std::string> choices;
};

struct KernelSchema {
  std::string name;
  std::string doc;
  std::vector<std::string> configs;
};

struct OpSchema {
  std::string name;
  std::string doc;
  std::vector<InputSchema> inputs;
  std::vector<OutputSchema> outputs;
  std::vector<AttrSchema> attrs;
  std::vector<KernelSchema> kernels;  // Those of the server's device, the preferred one first.
};

struct DeviceDescription {
  std::string id;  // "cpu" or "cuda:0".
  std::string name;
  std::string arch;
  uint32_t processors = 0;  // Multiprocessors, or CPU threads.
  uint64_t memory_bytes = 0;
  std::string uuid;  // "GPU-..." as nvidia-smi prints it; empty for the CPU.
};

struct Limits {
  uint64_t message_bytes = 0;
  uint64_t device_bytes = 0;
  uint64_t host_bytes = 0;
  uint64_t session_bytes = 0;
  uint32_t session_tensors = 0;
  uint32_t sessions = 0;
  uint32_t steps = 0;
  uint32_t rank = 0;
  double request_seconds = 0;
  double session_idle_seconds = 0;
  uint64_t shared_bytes = 0;
  uint32_t session_regions = 0;
  uint32_t session_programs = 0;
};

struct Usage {
  uint64_t device_bytes = 0;
  uint64_t resident_bytes = 0;
  uint64_t host_bytes = 0;
  uint32_t tensors = 0;
  uint32_t sessions = 0;
  uint32_t queued_requests = 0;
  uint32_t running_requests = 0;
  uint32_t regions = 0;
  uint32_t programs = 0;
  uint64_t graph_bytes = 0;  // The part of `device_bytes` that programs keep for their graphs.
};

struct ServerInfo {
  std::string version;
  std::string epoch;  // Differs after every restart.
  double uptime_seconds = 0;
  DeviceDescription device;
  uint32_t streams = 0;
  Limits limits;
  Usage usage;
  std::string identity;    // The caller's; empty on a server without authentication.
  bool may_share = false;  // This client may register and use regions.
};

struct TensorInfo {
  std::string handle;
  TensorSpec spec;
  bool sealed = false;   // False while it is still being uploaded.
  uint64_t version = 0;  // Rises with every change in place.
};

struct ProgramInfo {
  struct Input {
    std::string name;
    bool in_place = false;  // A step changes it, so it must be a ResidentTensor.
    // What a model's folder says that it takes. A size of -1 stands for any.
    std::optional<TensorSpec> spec = std::nullopt;
    bool batched = false;  // It has the program's batch axis.
  };

  std::string handle;              // Or a model's name.
  std::vector<Input> inputs = {};  // In the order of their first use.
  std::vector<std::string> outputs = {};
  uint32_t steps = 0;
  std::optional<int64_t> batch_axis = std::nullopt;
};

struct RegionInfo {
  std::string name;
  bool on_device = false;
  uint64_t offset = 0;  // Where it starts in its object or allocation.
  uint64_t bytes = 0;
  std::string key;      // The POSIX key, if it was registered by one.
  bool pinned = false;  // The device copies straight to and from it.
};

// One of a client's servers, as the client last saw it.
struct ReplicaInfo {
  std::string address;
  bool serving = false;
};

}  // namespace kernelserve::client
