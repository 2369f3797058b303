#include "server/assignment.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <cstdlib>
#include <iomanip>
#include <sstream>

#include "server/rpc/address.h"

namespace kernelserve {
namespace {

constexpr const char* kVariable = "_KERNELSERVE_ASSIGNMENT";
constexpr int kMostDevices = 64;
constexpr int kLastPort = 65535;

std::string WithPort(const std::string& address, int port) {
  return address.empty() ? "" : Address::Parse(address)->WithPort(port);
}

Result<int> NthPort(const std::string& address, int index) {
  const int first = address.empty() ? 0 : Address::Parse(address)->port;
  if (first + index <= kLastPort) return first == 0 ? 0 : first + index;
  return InvalidArgument("each device takes a port, and there are too few from ", address, " on");
}

}  // namespace

std::optional<Assignment> Assignment::Take() {
  // NOLINTBEGIN(concurrency-mt-unsafe): nothing of ours runs yet.
  const char* text = std::getenv(kVariable);
  if (text == nullptr) return std::nullopt;
  std::istringstream in(text);
  unsetenv(kVariable);
  // NOLINTEND(concurrency-mt-unsafe)
  Assignment taken;
  in >> std::quoted(taken.device) >> taken.index >> taken.count >> taken.ports.rpc >>
      taken.ports.metrics >> taken.restarts >> taken.supervisor >> taken.report_descriptor >>
      taken.log_descriptor >> std::quoted(taken.left_out);
  return in ? std::optional(taken) : std::nullopt;
}

std::string Assignment::ToVariable() const {
  return StrCat(kVariable, "=", std::quoted(device), " ", index, " ", count, " ", ports.rpc, " ",
                ports.metrics, " ", restarts, " ", supervisor, " ", report_descriptor, " ",
                log_descriptor, " ", std::quoted(left_out));
}

ServeOptions Assignment::Narrow(ServeOptions options) const {
  options.device = device;
  options.network.listen = WithPort(options.network.listen, ports.rpc);
  options.metrics_listen = WithPort(options.metrics_listen, ports.metrics);
  if (count > 1 && !options.network.socket.empty()) options.network.socket += StrCat(".", index);
  return options;
}

Result<std::vector<Assignment>> AssignDevices(const std::string& list,
                                              const ServeOptions& options) {
  const std::vector<std::string> names = absl::StrSplit(list, ',');
  const auto count = static_cast<int>(names.size());
  if (count > kMostDevices) {
    return InvalidArgument("--device names ", count, " devices; the limit is ", kMostDevices);
  }
  std::vector<Assignment> assignments;
  for (int index = 0; index < count; ++index) {
    Assignment next = {std::string(absl::StripAsciiWhitespace(names[index])), index, count};
    if (next.device.empty() ||
        (count > 1 && (next.device == kAllDevices || next.device == "auto"))) {
      return InvalidArgument("--device is ", Quote(list),
                             "; expected auto, all, or names such as cpu or cuda:0,cuda:1");
    }
    KS_ASSIGN_OR_RETURN(next.ports.rpc, NthPort(options.network.listen, index));
    KS_ASSIGN_OR_RETURN(next.ports.metrics, NthPort(options.metrics_listen, index));
    assignments.push_back(next);
  }
  return assignments;
}

}  // namespace kernelserve
