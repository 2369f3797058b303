// The program that `kernelserve bench` runs.
#include "cli/exit_status.h"
#include "cli/parser.h"
#include "cli/subcommands.h"

namespace kernelserve::cli {
namespace {

int Run(std::vector<char*> arguments) {
  // It is parsed as the subcommand, so that its help and errors read as the user typed it.
  Flags flags;
  Subcommand command = BenchSubcommand(flags);
  arguments.insert(arguments.begin() + 1, command.name.data());
  const Result<std::string> chosen = ParseCommandLine(arguments, {&command, 1});
  if (!chosen.ok() || chosen->empty()) return Report(chosen.status(), AsksForJson(arguments));
  const Result<bool> passed = BenchCommand(flags);
  const ExitStatus status = Report(passed.status(), flags.json);
  return passed.ok() && !*passed ? kFailure : status;
}

}  // namespace
}  // namespace kernelserve::cli

int main(int argc, char** argv) {
  namespace cli = kernelserve::cli;
  return cli::CatchingExceptions([&] { return cli::Run({argv, argv + argc}); });
}
