// Lists of names for error messages.
#pragma once

#include <functional>
#include <string>

#include "kernelserve/status.h"

namespace kernelserve {

// "a, b, c", or "none". `name` picks what to print from an item, as in &InputDef::name.
template <typename Items, typename Name = std::identity>
std::string JoinNames(const Items& items, Name name = {}) {
  std::string joined;
  for (const auto& item : items)
    joined += StrCat(joined.empty() ? "" : ", ", std::invoke(name, item));
  return joined.empty() ? "none" : joined;
}

}  // namespace kernelserve
