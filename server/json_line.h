// One flat JSON object on one line, for the log and the ready file.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>

namespace kernelserve {

struct Field {
  std::string_view name;
  std::variant<std::string_view, int64_t, double> value;
};

// Valid, and ASCII, whatever the bytes: those that are not UTF-8 become U+FFFD. Ends in a newline.
std::string JsonLine(std::span<const Field> fields);

}  // namespace kernelserve
