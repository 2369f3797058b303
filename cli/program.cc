#include "cli/program.h"

#include <unistd.h>

#include <filesystem>

#include "cli/commands.h"
#include "cli/exit_status.h"
#include "cli/parser.h"
#include "cli/serve.h"
#include "cli/subcommands.h"
#include "kernels/core/file_descriptor.h"

namespace kernelserve::cli {
namespace {

// `bench` and `selftest` need the operators' references and cases, which the program that serves
// does not link. So each is a program of its own, installed beside this one. Returns only an error.
Status ExecSubcommand(std::span<char*> arguments) {
  std::string program = std::filesystem::read_symlink("/proc/self/exe")
                            .replace_filename(StrCat("kernelserve-", arguments[0]));
  std::vector<char*> argv = {program.data()};
  argv.insert(argv.end(), arguments.begin() + 1, arguments.end());
  argv.push_back(nullptr);
  execv(program.c_str(), argv.data());
  const std::string error = LastError();
  return FailedPrecondition("cannot run ", Quote(program), ": ", error);
}

Status Dispatch(const std::string& command, const Flags& flags) {
  if (command == "run") return RunCommand(flags);
  if (command == "ops") return OpsCommand(flags);
  if (command == "preloaded") return PreloadedCommand(flags);
  if (command == "status") return StatusCommand(flags);
  if (command == "health") return HealthCommand(flags);
  return InvalidArgument(command, " must be the first argument");
}

int Run(std::span<char*> arguments, ServeFlags& serve) {
  const std::string_view first = arguments.size() > 1 ? arguments[1] : "";
  if (first == "bench" || first == "selftest") {
    return Report(ExecSubcommand(arguments.subspan(1)), AsksForJson(arguments));
  }
  Flags flags;
  std::vector<Subcommand> commands = ClientSubcommands(flags);
  commands.insert(commands.begin(), ServeSubcommand(serve));
  commands.push_back(BenchSubcommand(flags));
  commands.push_back({"selftest", "Check this machine's kernels against their references", {}});
  const Result<std::string> chosen = ParseCommandLine(arguments, commands);
  if (!chosen.ok() || chosen->empty()) return Report(chosen.status(), AsksForJson(arguments));
  if (*chosen == "serve") return ServeCommand(serve, arguments.data());
  return Report(Dispatch(*chosen, flags), flags.json);
}

}  // namespace

int Main(int argc, char** argv, ServeOptions options) {
  ServeFlags serve = {std::move(options)};
  return CatchingExceptions([&] { return Run(std::span(argv, argc), serve); });
}

}  // namespace kernelserve::cli
