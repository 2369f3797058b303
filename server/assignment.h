// What the supervisor and a worker tell each other. A worker is this same program, with the same
// arguments, that finds an assignment in its environment.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/serve.h"

namespace kernelserve {

// A worker that is given this device reports the GPUs' names, with commas between them, and exits.
inline constexpr std::string_view kAllDevices = "all";

struct Ports {
  int rpc = 0;
  int metrics = 0;
};

struct Assignment {
  // Removes it from the environment. Empty in a process that no supervisor started.
  static std::optional<Assignment> Take();
  // NAME=VALUE.
  std::string ToVariable() const;

  // The options with this worker's own device, addresses and socket.
  ServeOptions Narrow(ServeOptions options) const;

  std::string device;
  int index = 0;  // Among `count` devices.
  int count = 1;
  Ports ports = {};
  int restarts = 0;
  std::string left_out =
      {};  // The kernels that failed the first worker's check, with spaces between.

  int supervisor = 0;
  // The worker writes one line here: once it serves, the two ports, its device and `left_out`.
  int report_descriptor = -1;
  // The supervisor's stderr. The worker's own is a pipe, for what libraries print.
  int log_descriptor = -1;
};

// One for each device of a list with commas, on consecutive ports. The addresses must be valid.
Result<std::vector<Assignment>> AssignDevices(const std::string& list, const ServeOptions& options);

}  // namespace kernelserve
