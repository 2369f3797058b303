#include "cli/program.h"

#include <algorithm>
#include <iostream>

#include "cli/commands.h"
#include "cli/parser.h"
#include "cli/preload.h"
#include "cli/report.h"
#include "cli/subcommands.h"
#include "kernels/harness/selftest.h"

namespace kernelserve::cli {
namespace {

enum ExitStatus : uint8_t { kSuccess = 0, kFailure = 1, kBadInput = 2, kUnreachable = 3 };

Status Dispatch(const std::string& command, const Flags& flags) {
  if (command == "run") return RunCommand(flags);
  if (command == "ops") return OpsCommand(flags);
  if (command == "status") return StatusCommand(flags);
  if (command == "health") return HealthCommand(flags);
  return InvalidArgument(command, " must be the first argument");
}

int ServeCommand(ServeOptions options, const Flags& flags, char** argv) {
  if (options.listen == "off") options.listen.clear();
  if (options.metrics_listen == "off") options.metrics_listen.clear();
  if (!flags.preload.empty()) options.open_preloads = [&] { return OpenPreloads(flags.preload); };
  return Serve(options, argv);
}

int Report(const Status& status, bool json) {
  if (status.ok()) return std::cout.flush() ? kSuccess : kFailure;
  std::cerr << "kernelserve: " << status << '\n';
  if (json) std::cout << ErrorJson(status);
  if (status.code() == StatusCode::kUnavailable) return kUnreachable;
  return status.code() == StatusCode::kInvalidArgument ? kBadInput : kFailure;
}

int Run(int argc, char** argv, ServeOptions& options) {
  // The selftest parses its own flags, as it is also a program of its own.
  if (argc > 1 && std::string_view(argv[1]) == "selftest") return SelftestMain(argc - 1, argv + 1);

  Flags flags;
  const Result<std::string> parsed = ParseCommandLine(argc, argv, Subcommands(options, flags));
  if (!parsed.ok() || parsed->empty()) {
    return Report(parsed.status(), std::count(argv, argv + argc, std::string_view("--json")) > 0);
  }
  if (*parsed == "serve") return ServeCommand(options, flags, argv);
  if (*parsed == "bench") {
    const Result<bool> passed = BenchCommand(flags);
    const int status = Report(passed.status(), flags.json);
    return passed.ok() && !*passed ? kFailure : status;
  }
  return Report(Dispatch(*parsed, flags), flags.json);
}

}  // namespace

int Main(int argc, char** argv, ServeOptions options) {
  try {
    return Run(argc, argv, options);
  } catch (const std::exception& error) {
    std::cerr << "kernelserve: " << error.what() << '\n';
    return kFailure;
  }
}

}  // namespace kernelserve::cli
