// An operator's named scalar arguments.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <variant>

namespace kernelserve {

// Text is accepted for every type ("true", "3", "0.5"), so a command line needs no schema.
using AttrValue = std::variant<bool, int64_t, double, std::string>;
using Attrs = std::map<std::string, AttrValue, std::less<>>;

// For messages: text comes quoted and escaped.
std::string AttrToString(const AttrValue& value);

}  // namespace kernelserve
