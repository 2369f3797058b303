#include "cli/program.h"

#include "cli/commands.h"
#include "cli/serve.h"
#include "kernels/core/file_descriptor.h"
#include "kernels/core/process.h"

namespace kernelserve::cli {

int Main(int argc, char** argv, ServeOptions options) {
  const std::span arguments(argv, argc);
  // These two need the operators' references and cases, which the program that serves does not
  // link. So each is a program of its own.
  if (const std::string first = argc > 1 ? argv[1] : ""; first == "bench" || first == "selftest") {
    std::string program = ProgramBesideThis("kernelserve-" + first);
    argv[1] = program.data();
    execv(argv[1], argv + 1);
    const std::string error = LastError();
    return ReportFailure(FailedPrecondition("cannot run ", Quote(program), ": ", error), arguments);
  }
  Flags flags;
  ServeFlags serve = {std::move(options)};
  std::vector<Subcommand> commands = ClientSubcommands(flags);
  commands.insert(commands.begin(), ServeSubcommand(serve, argv));
  commands.push_back(BenchSubcommand(flags));
  commands.push_back({"selftest", "Check this machine's kernels against their references", {}, [] {
                        return InvalidArgument("selftest must be the first argument");
                      }});
  return RunCommandLine("kernelserve", "Serves GPU kernels over gRPC, and runs them from files.",
                        arguments, commands);
}

}  // namespace kernelserve::cli
