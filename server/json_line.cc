#include "server/json_line.h"

#include <nlohmann/json.hpp>

namespace kernelserve {

std::string JsonLine(std::span<const Field> fields) {
  using Json = nlohmann::json;
  std::string line = "{";
  for (const Field& field : fields) {
    const Json value = std::visit([](auto plain) { return Json(plain); }, field.value);
    line.append(line.size() > 1 ? ",\"" : "\"").append(field.name).append("\":");
    line += value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  }
  return line + "}\n";
}

}  // namespace kernelserve
