// The W3C Trace Context header.
#pragma once

#include <absl/strings/ascii.h>

#include <algorithm>
#include <string_view>

namespace kernelserve::rpc {

struct TraceContext {
  std::string_view trace_id;
  std::string_view span_id;
};

// Reads VERSION-TRACEID-SPANID-FLAGS. Both ids are empty for anything invalid.
inline TraceContext ParseTraceParent(std::string_view header) {
  constexpr std::string_view kForm = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
  const auto fits = [](char c, char form) {
    return form == '-' ? c == '-' : absl::ascii_isxdigit(c) && !absl::ascii_isupper(c);
  };
  if (!std::ranges::equal(header.substr(0, kForm.size()), kForm, fits)) return {};
  // Later versions may add fields.
  const bool ends_well =
      header.size() == kForm.size() || (!header.starts_with("00") && header[kForm.size()] == '-');
  const TraceContext ids = {header.substr(3, 32), header.substr(36, 16)};
  const auto is_zero = [](std::string_view id) {
    return id.find_first_not_of('0') == std::string_view::npos;
  };
  if (!ends_well || header.starts_with("ff") || is_zero(ids.trace_id) || is_zero(ids.span_id)) {
    return {};
  }
  return ids;
}

}  // namespace kernelserve::rpc
