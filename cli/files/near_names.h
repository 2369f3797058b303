// Suggestions for a name that was not found.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace kernelserve::cli {

// The few names most like `wanted`, as a quoted list. Those that end with `suffix` come first.
std::string NearNames(std::string_view wanted, std::string_view suffix,
                      std::span<const std::string> names);

// The first few names as a quoted list, with a count of the rest.
std::string SomeNames(std::span<const std::string> names);

}  // namespace kernelserve::cli
