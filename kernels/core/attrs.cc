#include "kernelserve/attrs.h"

#include "kernelserve/status.h"

namespace kernelserve {

std::string AttrToString(const AttrValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return Quote(*text);
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  return std::visit([](const auto& number) { return StrCat(number); }, value);
}

}  // namespace kernelserve
