// The `kernelserve` command: what runs, and its exit status. docs/cli.md is the manual.
#include <algorithm>
#include <iostream>

#include "client/cli/commands.h"
#include "client/cli/parser.h"
#include "client/cli/report.h"
#include "client/cli/subcommands.h"
#include "kernels/harness/selftest.h"
#include "server/serve.h"

namespace kernelserve::cli {
namespace {

enum ExitStatus : uint8_t { kSuccess = 0, kFailure = 1, kBadInput = 2, kUnreachable = 3 };

Status Dispatch(const std::string& command, const Flags& flags, ServeOptions options) {
  if (command == "run") return RunCommand(flags);
  if (command == "bench") return BenchCommand(flags);
  if (command == "ops") return OpsCommand(flags);
  if (command == "status") return StatusCommand(flags);
  if (command == "health") return HealthCommand(flags);
  if (options.listen == "off") options.listen.clear();
  if (options.metrics_listen == "off") options.metrics_listen.clear();
  KS_ASSIGN_OR_RETURN(options.preload, OpenPreloads(flags.preload));
  return Serve(std::move(options));
}

int Report(const Status& status, bool json) {
  if (status.ok()) return std::cout.flush() ? kSuccess : kFailure;
  std::cerr << "kernelserve: " << status << '\n';
  if (json) std::cout << ErrorJson(status);
  if (status.code() == StatusCode::kUnavailable) return kUnreachable;
  return status.code() == StatusCode::kInvalidArgument ? kBadInput : kFailure;
}

int Main(int argc, char** argv) {
  // The selftest parses its own flags, as it is also a program of its own.
  if (argc > 1 && std::string_view(argv[1]) == "selftest") return SelftestMain(argc - 1, argv + 1);

  ServeOptions options;
  Flags flags;
  const Result<std::string> parsed = ParseCommandLine(argc, argv, Subcommands(options, flags));
  if (!parsed.ok() || parsed->empty()) {
    return Report(parsed.status(), std::count(argv, argv + argc, std::string_view("--json")) > 0);
  }
  const std::string& command = *parsed;
  if (command == "selftest") return Report(InvalidArgument("selftest must come first"), false);
  const int status = Report(Dispatch(command, flags, options), flags.json);
  // A server that cannot listen has failed; it is not one that cannot be reached.
  return command == "serve" && status == kUnreachable ? kFailure : status;
}

}  // namespace
}  // namespace kernelserve::cli

int main(int argc, char** argv) {
  try {
    return kernelserve::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "kernelserve: " << error.what() << '\n';
    return kernelserve::cli::kFailure;
  }
}
