#include "cli/parser.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cstdlib>
#include <iostream>

namespace kernelserve::cli {
namespace {

void Declare(CLI::App& command, const Flag& flag) {
  if (flag.kind == Flag::Kind::kSwitch) {
    command.add_flag(flag.name, flag.help);
    return;
  }
  CLI::Option& option = *command.add_option(flag.name, CLI::callback_t(), flag.help);
  option.type_name(flag.type)->default_str(flag.default_text)->required(flag.required);
  if (flag.kind != Flag::Kind::kList) return;
  option.multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  // A flag takes one value each time, so that positional arguments may follow it.
  if (option.get_positional()) option.expected(0, -1)->allow_extra_args();
}

// The variables are not left to CLI11, which reads those of every subcommand, chosen or not, and
// in some releases ignores a bad value.
Status Apply(const Flag& flag, const std::vector<std::string>& given) {
  for (const std::string& text : given) KS_RETURN_IF_ERROR(flag.set(text).WithContext(flag.name));
  if (!given.empty() || !flag.has_variable) return {};
  const char* text = std::getenv(flag.Variable().c_str());  // NOLINT(concurrency-mt-unsafe)
  if (text == nullptr || *text == '\0') return {};
  return flag.set(text).WithContext(flag.Variable());
}

}  // namespace

Result<std::string> ParseCommandLine(std::span<char* const> arguments,
                                     std::span<const Subcommand> commands) {
  CLI::App app("Serves GPU kernels over gRPC, and runs them from files.", "kernelserve");
  app.set_version_flag("--version", "kernelserve " KERNELSERVE_VERSION, "Print the version");
  app.get_formatter()->column_width(36);
  app.require_subcommand(0, 1);
  for (const Subcommand& command : commands) {
    CLI::App& declared = *app.add_subcommand(command.name, command.help);
    for (const Flag& flag : command.flags) Declare(declared, flag);
    declared.footer(command.footer);
  }
  app.footer("`kernelserve SUBCOMMAND --help` lists a subcommand's flags.");
  try {
    app.parse(static_cast<int>(arguments.size()), arguments.data());
  } catch (const CLI::Success& done) {
    app.exit(done);
    return std::string();
  } catch (const CLI::ParseError& error) {
    return InvalidArgument(error.what(), "; see --help");
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return InvalidArgument("name a subcommand");
  }
  const CLI::App& chosen = *app.get_subcommands()[0];
  for (const Flag& flag :
       std::ranges::find(commands, chosen.get_name(), &Subcommand::name)->flags) {
    KS_RETURN_IF_ERROR(Apply(flag, chosen.get_option(flag.name)->results()));
  }
  return chosen.get_name();
}

}  // namespace kernelserve::cli
