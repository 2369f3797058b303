#include "cli/command_line.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <charconv>
#include <iostream>
#include <limits>

#include "cli/arguments.h"
#include "cli/report.h"

namespace kernelserve::cli {
namespace {

template <typename Value, typename Parse>
std::function<Status(std::string_view)> Storing(Value& value, Parse parse) {
  return [&value, parse](std::string_view text) -> Status {
    KS_ASSIGN_OR_RETURN(value, parse(text));
    return {};
  };
}

Result<bool> ParseSwitch(std::string_view text) {
  const std::string word = absl::AsciiStrToLower(std::string(text));
  if (word == "true" || word == "1" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "0" || word == "no" || word == "off") return false;
  return InvalidArgument(Quote(text), " is neither true nor false");
}

Result<double> ParseRate(std::string_view text) {
  Result<double> rate = ParseNumber<double>(text);
  if (rate.ok() && *rate >= 1e-9 && *rate <= 1e9) return rate;
  return InvalidArgument(Quote(text), " is not a number from 10^-9 to 10^9");
}

Result<unsigned> ParseMode(std::string_view text) {
  unsigned mode = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), mode, 8);
  if (error == std::errc() && end == text.end() && mode <= 0777) return mode;
  return InvalidArgument(Quote(text), " is not a file mode; expected one like 0600 or 0660");
}

template <typename Integer>
Result<Integer> ParseInteger(std::string_view text) {
  Integer number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error == std::errc() && end == text.end()) return number;
  return InvalidArgument(Quote(text), " is not an integer from ",
                         std::numeric_limits<Integer>::min(), " to ",
                         std::numeric_limits<Integer>::max());
}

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
  const std::string variable = "KERNELSERVE_" + absl::AsciiStrToUpper(absl::StrReplaceAll(
                                                    flag.name.substr(2), {{"-", "_"}}));
  const char* text = std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe)
  if (text == nullptr || *text == '\0') return {};
  return flag.set(text).WithContext(variable);
}

Result<int> ParseAndRun(CLI::App& app, std::span<char* const> arguments,
                        std::span<const Subcommand> commands) {
  app.set_version_flag("--version", "kernelserve " KERNELSERVE_VERSION, "Print the version");
  app.get_formatter()->column_width(36);
  app.require_subcommand(0, 1);
  for (const Subcommand& command : commands) {
    CLI::App& declared = *app.add_subcommand(command.name, command.help);
    for (const Flag& flag : command.flags) Declare(declared, flag);
    declared.footer(command.footer);
  }
  app.footer("`" + app.get_name() + " SUBCOMMAND --help` lists a subcommand's flags.");
  try {
    app.parse(static_cast<int>(arguments.size()), arguments.data());
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    return InvalidArgument(error.what(), "; see --help");
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return InvalidArgument("name a subcommand");
  }
  const CLI::App& chosen = *app.get_subcommands()[0];
  const Subcommand& command = *std::ranges::find(commands, chosen.get_name(), &Subcommand::name);
  for (const Flag& flag : command.flags) {
    KS_RETURN_IF_ERROR(Apply(flag, chosen.get_option(flag.name)->results()));
  }
  return command.run();
}

}  // namespace

int RunCommandLine(const std::string& program, const std::string& help,
                   std::span<char* const> arguments, std::span<const Subcommand> commands) {
  try {
    CLI::App app(help, program);
    const Result<int> status = ParseAndRun(app, arguments, commands);
    if (!status.ok()) return ReportFailure(status.status(), arguments);
    return std::cout.flush() ? *status : kFailure;
  } catch (const std::exception& error) {
    return ReportFailure(Internal(error.what()), arguments);
  }
}

int ReportFailure(const Status& error, std::span<char* const> arguments) {
  std::cerr << "kernelserve: " << error << '\n';
  if (std::ranges::count(arguments, std::string_view("--json")) > 0)
    std::cout << FailureJson(error);
  if (error.code() == StatusCode::kUnavailable) return kUnreachable;
  return error.code() == StatusCode::kInvalidArgument ? kBadInput : kFailure;
}

FlagList Joined(std::initializer_list<FlagList> lists) {
  FlagList all;
  for (const FlagList& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

Flag Flag::WithVariable() && {
  has_variable = true;
  return std::move(*this);
}

Flag Flag::Required() && {
  required = true;
  return std::move(*this);
}

Flag TextFlag(std::string name, std::string type, std::string& value, std::string help) {
  const auto set = [&value](std::string_view text) {
    value = text;
    return Status();
  };
  return {std::move(name), std::move(type), std::move(help), set, value};
}

Flag ListFlag(std::string name, std::string type, std::vector<std::string>& values,
              std::string help) {
  const auto add = [&values](std::string_view text) {
    values.emplace_back(text);
    return Status();
  };
  if (name.starts_with('-')) help += "; may be repeated";
  return {std::move(name), std::move(type), std::move(help), add, "", Flag::Kind::kList};
}

Flag SwitchFlag(std::string name, bool& value, std::string help) {
  return {std::move(name),    "", std::move(help), Storing(value, ParseSwitch), "",
          Flag::Kind::kSwitch};
}

Flag SizeFlag(std::string name, int64_t& value, std::string help) {
  return {std::move(name), "SIZE", std::move(help), Storing(value, ParseSize),
          value == 0 ? "" : FormatSize(static_cast<double>(value))};
}

Flag SecondsFlag(std::string name, double& value, std::string help) {
  return {std::move(name), "SECONDS", std::move(help), Storing(value, ParseSeconds), StrCat(value)};
}

Flag RateFlag(std::string name, double& value, std::string help) {
  return {std::move(name), "RATE", std::move(help), Storing(value, ParseRate)};
}

Flag ModeFlag(std::string name, unsigned& value, std::string help) {
  return {std::move(name), "MODE", std::move(help), Storing(value, ParseMode),
          StrCat("0", std::oct, value)};
}

template <typename Integer>
Flag IntegerFlag(std::string name, Integer& value, std::string help) {
  return {std::move(name), "N", std::move(help), Storing(value, ParseInteger<Integer>),
          StrCat(value)};
}

template Flag IntegerFlag(std::string, int&, std::string);
template Flag IntegerFlag(std::string, int64_t&, std::string);
template Flag IntegerFlag(std::string, uint32_t&, std::string);
template Flag IntegerFlag(std::string, uint64_t&, std::string);

}  // namespace kernelserve::cli
