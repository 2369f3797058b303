#include "cli/arguments.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <vector>

namespace kernelserve::cli {
namespace {

constexpr std::string_view kUnitLetters = "kmgt";

std::string_view Trim(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

template <typename Number>
Result<std::vector<Number>> ParseList(std::string_view text) {
  std::vector<Number> numbers;
  for (const std::string_view part : Split(text, ',')) {
    KS_ASSIGN_OR_RETURN(numbers.emplace_back(), ParseNumber<Number>(part));
  }
  return numbers;
}

// 0 for an unknown unit.
double UnitBytes(std::string_view text) {
  const std::string unit = absl::AsciiStrToLower(std::string(text));
  if (unit.empty() || unit == "b") return 1;
  const size_t index = kUnitLetters.find(unit[0]);
  if (index == std::string_view::npos) return 0;
  const auto power = static_cast<double>(index + 1);
  const std::string rest = unit.substr(1);
  if (rest == "b") return std::pow(1000.0, power);
  return rest.empty() || rest == "i" || rest == "ib" ? std::pow(1024.0, power) : 0;
}

Result<client::Distribution> ParseDistribution(std::string_view text) {
  // In Distribution's order.
  constexpr std::array<std::string_view, 4> kNames = {"normal", "uniform", "cauchy", "binary"};
  const auto* name = std::ranges::find(kNames, text);
  if (name != kNames.end()) return static_cast<client::Distribution>(name - kNames.begin());
  return InvalidArgument("unknown distribution ", Quote(text),
                         "; expected normal, uniform, cauchy or binary");
}

}  // namespace

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!Trim(text).empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    parts.push_back(Trim(text.substr(0, end)));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

template <typename Number>
Result<Number> ParseNumber(std::string_view text) {
  Number number{};
  const size_t sign = text.starts_with('+') && !text.starts_with("+-") ? 1 : 0;
  const auto [end, error] = std::from_chars(text.begin() + sign, text.end(), number);
  if (error == std::errc() && end == text.end()) return number;
  return InvalidArgument(Quote(text), " is not ",
                         std::is_integral_v<Number> ? "a 64-bit integer" : "a number");
}

template Result<int64_t> ParseNumber(std::string_view);
template Result<double> ParseNumber(std::string_view);

Result<int64_t> ParseSize(std::string_view text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const Result<double> number = ParseNumber<double>(text.substr(0, digits));
  const double unit = UnitBytes(Trim(text.substr(digits)));
  if (!number.ok() || unit == 0) {
    return InvalidArgument(Quote(text), " is not a size; expected one like 512MiB, 8GiB or 8g");
  }
  const double bytes = *number * unit;
  if (bytes > 0x1p53) return InvalidArgument(Quote(text), " is above the limit of 8192TiB");
  return std::llround(bytes);
}

std::string FormatSize(double bytes) {
  for (const char* unit : {" B", " KiB", " MiB", " GiB"}) {
    if (bytes < 1024) return StrCat(std::setprecision(bytes < 999 ? 3 : 4), bytes, unit);
    bytes /= 1024;
  }
  return StrCat(std::setprecision(4), bytes, " TiB");
}

Result<double> ParseSeconds(std::string_view text) {
  Result<double> seconds =
      ParseNumber<double>(text.substr(0, text.size() - (text.ends_with('s') ? 1 : 0)));
  if (seconds.ok() && *seconds >= 0 && *seconds <= 1e9) return seconds;
  return InvalidArgument(Quote(text), " is not a number of seconds from 0 to 10^9");
}

Result<Attrs> ParseAttrs(std::span<const std::string> arguments) {
  Attrs attrs;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    const std::string name = argument.substr(0, equals);
    const std::string value = equals == std::string::npos ? "true" : argument.substr(equals + 1);
    if (!attrs.emplace(name, value).second) {
      return InvalidArgument("attribute ", Quote(name), " is given twice");
    }
  }
  return attrs;
}

bool LooksLikeSpec(std::string_view text) {
  const size_t open = text.find('[');
  return open != std::string_view::npos && open > 0 && text.find('/') == std::string_view::npos;
}

Result<client::RandomTensor> ParseRandomTensor(std::string_view text) {
  const size_t open = text.find('[');
  const size_t close = text.find(']', open);
  const std::string_view tail = text.substr(std::min(close, text.size() - 1) + 1);
  const std::vector<std::string_view> fill = Split(tail, ':');  // The first is empty.
  if (close == std::string_view::npos || fill.size() > 4 || (!fill.empty() && !fill[0].empty())) {
    return InvalidArgument(Quote(text), " is not a spec; expected one like bf16[4096,4096] or ",
                           "f32[8,8]:uniform:2:-1");
  }
  client::RandomTensor tensor;
  KS_ASSIGN_OR_RETURN(tensor.spec.dtype, ParseDType(text.substr(0, open)));
  KS_ASSIGN_OR_RETURN(tensor.spec.shape,
                      ParseList<int64_t>(text.substr(open + 1, close - open - 1)));
  KS_RETURN_IF_ERROR(tensor.spec.Validate());
  if (tensor.spec.dtype == DType::kBool) tensor.distribution = client::Distribution::kBinary;
  if (fill.size() > 1) {
    KS_ASSIGN_OR_RETURN(tensor.distribution, ParseDistribution(fill[1]));
  }
  if (fill.size() > 2) {
    KS_ASSIGN_OR_RETURN(tensor.scale, ParseNumber<double>(fill[2]));
  }
  if (fill.size() > 3) {
    KS_ASSIGN_OR_RETURN(tensor.offset, ParseNumber<double>(fill[3]));
  }
  return tensor;
}

bool LooksLikeValues(std::string_view text) {
  return (text.starts_with('[') && text.ends_with(']')) ||
         (!Trim(text).empty() && ParseList<double>(text).ok());
}

Result<client::Tensor> ParseValues(std::string_view text, std::span<const DType> allowed) {
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  if (bracketed) text = text.substr(1, text.size() - 2);
  // A mask may be either, and the two mean different things, so there the text decides.
  const auto allows = [&](DType dtype) { return std::ranges::count(allowed, dtype) > 0; };
  const auto choose = [&](DType usual) { return allowed.size() == 1 ? allowed[0] : usual; };
  if (std::ranges::none_of(allowed, IsFloat) ||
      (allows(DType::kI64) && ParseList<int64_t>(text).ok())) {
    KS_ASSIGN_OR_RETURN(const std::vector<int64_t> values, ParseList<int64_t>(text));
    return client::Tensor::FromInts({choose(DType::kI64), {std::ssize(values)}}, values);
  }
  KS_ASSIGN_OR_RETURN(const std::vector<float> values, ParseList<float>(text));
  const bool scalar = !bracketed && values.size() == 1;
  return client::Tensor::FromFloats(
      {choose(DType::kF32), scalar ? Shape() : Shape{std::ssize(values)}}, values);
}

}  // namespace kernelserve::cli
