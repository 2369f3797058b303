#include "kernels/core/attr_coercion.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "kernels/core/names.h"

namespace kernelserve {
namespace {

template <typename Number>
std::optional<Number> ParseNumber(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

std::optional<AttrValue> AsInt(const AttrValue& value) {
  if (std::holds_alternative<int64_t>(value)) return value;
  if (const auto* text = std::get_if<std::string>(&value)) return ParseNumber<int64_t>(*text);
  const auto* real = std::get_if<double>(&value);
  if (real == nullptr || std::trunc(*real) != *real || std::fabs(*real) > 0x1p53) {
    return std::nullopt;
  }
  return static_cast<int64_t>(*real);
}

std::optional<AttrValue> AsBool(const AttrValue& value) {
  if (std::holds_alternative<bool>(value)) return value;
  if (const auto* text = std::get_if<std::string>(&value)) {
    if (*text == "true" || *text == "True" || *text == "TRUE") return true;
    if (*text == "false" || *text == "False" || *text == "FALSE") return false;
  }
  const std::optional<AttrValue> number = AsInt(value);
  if (number == AttrValue(int64_t{1})) return true;
  if (number == AttrValue(int64_t{0})) return false;
  return std::nullopt;
}

std::optional<AttrValue> AsFloat(const AttrValue& value) {
  std::optional<double> real;
  if (const auto* given = std::get_if<double>(&value)) real = *given;
  if (const auto* whole = std::get_if<int64_t>(&value)) real = static_cast<double>(*whole);
  if (const auto* text = std::get_if<std::string>(&value)) real = ParseNumber<double>(*text);
  if (!real || !std::isfinite(*real)) return std::nullopt;
  return *real;
}

Status Mismatch(const AttrDef& def, const AttrValue& value, std::string_view expected) {
  return InvalidArgument("attribute '", def.name, "' is ", AttrToString(value), "; expected ",
                         expected);
}

Result<AttrValue> CoerceText(const AttrDef& def, const AttrValue& value) {
  const auto mismatch = [&] {
    return Mismatch(def, value,
                    def.choices.empty() ? StrCat("a ", AttrTypeName(def.type))
                                        : "one of " + JoinNames(def.choices));
  };
  const auto* given = std::get_if<std::string>(&value);
  if (given == nullptr) return mismatch();
  std::string text = *given;
  if (def.type == AttrType::kDType) {
    const Result<DType> dtype = ParseDType(text);
    if (!dtype.ok()) return mismatch();
    text = DTypeName(*dtype);
  }
  if (!def.choices.empty() && std::ranges::find(def.choices, text) == def.choices.end()) {
    return mismatch();
  }
  return text;
}

}  // namespace

Result<AttrValue> CoerceAttr(const AttrDef& def, const AttrValue& value) {
  switch (def.type) {
    case AttrType::kBool:
      if (auto flag = AsBool(value)) return *flag;
      return Mismatch(def, value, "true or false");
    case AttrType::kInt:
      if (auto whole = AsInt(value)) return *whole;
      return Mismatch(def, value, "an integer");
    case AttrType::kFloat:
      if (auto real = AsFloat(value)) return *real;
      return Mismatch(def, value, "a finite number");
    default:
      return CoerceText(def, value);
  }
}

}  // namespace kernelserve
