#include "cli/flag.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <charconv>
#include <limits>

#include "cli/arguments.h"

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

}  // namespace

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

std::string Flag::Variable() const {
  if (!has_variable) return {};
  return "KERNELSERVE_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name.substr(2), {{"-", "_"}}));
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
template Flag IntegerFlag(std::string, uint32_t&, std::string);
template Flag IntegerFlag(std::string, uint64_t&, std::string);

}  // namespace kernelserve::cli
