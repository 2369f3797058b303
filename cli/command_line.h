// Subcommands and their flags as plain data, so that one file alone includes the parser.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/core/names.h"
#include "kernelserve/status.h"

namespace kernelserve::cli {

struct Flag {
  enum class Kind : uint8_t { kValue, kSwitch, kList };

  // It may also be set in the environment: "--host-bytes" as KERNELSERVE_HOST_BYTES.
  Flag WithVariable() &&;
  Flag Required() &&;

  std::string name;  // A name without dashes is a positional argument.
  std::string type;
  std::string help;
  std::function<Status(std::string_view)> set;
  std::string default_text = {};
  Kind kind = Kind::kValue;
  bool has_variable = false;
  bool required = false;
};

using FlagList = std::vector<Flag>;

FlagList Joined(std::initializer_list<FlagList> lists);

struct Subcommand {
  std::string name;
  std::string help;
  FlagList flags;
  // Called once the flags are set. Gives the exit status, or an error to print.
  std::function<Result<int>()> run;
  std::string footer = {};
};

enum ExitStatus : uint8_t { kSuccess = 0, kFailure = 1, kBadInput = 2, kUnreachable = 3 };

// Reads the arguments and the environment into the chosen subcommand's flags, and runs it. Prints
// any error, and returns the exit status.
int RunCommandLine(const std::string& program, const std::string& help,
                   std::span<char* const> arguments, std::span<const Subcommand> commands);
// Prints the error, as JSON too if the arguments ask for that, and returns its exit status.
int ReportFailure(const Status& error, std::span<char* const> arguments);

// Each of these stores into `value`, whose present content is the default.
Flag TextFlag(std::string name, std::string type, std::string& value, std::string help);
Flag ListFlag(std::string name, std::string type, std::vector<std::string>& values,
              std::string help);
Flag SwitchFlag(std::string name, bool& value, std::string help);
Flag SizeFlag(std::string name, int64_t& value, std::string help);
Flag SecondsFlag(std::string name, double& value, std::string help);
// A number above 0, with no default.
Flag RateFlag(std::string name, double& value, std::string help);
Flag ModeFlag(std::string name, unsigned& value, std::string help);
// For int, int64_t, uint32_t and uint64_t.
template <typename Integer>
Flag IntegerFlag(std::string name, Integer& value, std::string help);

template <typename Value>
Flag ChoiceFlag(std::string name, Value& value,
                const std::vector<std::pair<std::string, Value>>& choices, std::string help) {
  Flag flag = {.name = std::move(name), .help = std::move(help)};
  for (const auto& [word, meaning] : choices) {
    flag.type += flag.type.empty() ? word : "|" + word;
    if (meaning == value) flag.default_text = word;
  }
  flag.set = [&value, choices](std::string_view text) -> Status {
    for (const auto& [word, meaning] : choices) {
      if (word != text) continue;
      value = meaning;
      return {};
    }
    return InvalidArgument(Quote(text), " is not one of ",
                           JoinNames(choices, &std::pair<std::string, Value>::first));
  };
  return flag;
}

}  // namespace kernelserve::cli
