#include "client/cpp/src/http2/response.h"

#include <absl/strings/ascii.h>
#include <nghttp2/nghttp2.h>

#include <charconv>

#include "proto/wire_convert.h"

namespace kernelserve::client::internal {
namespace {

// -1 for what is not a number.
int NumberIn(std::string_view text, int base = 10) {
  int number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number, base);
  return number;
}

// gRPC asks that a broken escape be kept as it is.
std::string PercentDecode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           absl::ascii_isxdigit(text[i + 1]) && absl::ascii_isxdigit(text[i + 2]);
    decoded += is_escape ? static_cast<char>(NumberIn(text.substr(i + 1, 2), 16)) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

// gRPC's standard mapping, for a response that has no grpc-status.
StatusCode CodeOfHttpStatus(int http_status) {
  if (http_status == 400) return StatusCode::kInternal;
  if (http_status == 401) return StatusCode::kUnauthenticated;
  if (http_status == 403) return StatusCode::kPermissionDenied;
  if (http_status == 404) return StatusCode::kUnimplemented;
  const bool is_passing = http_status == 429 || (http_status >= 502 && http_status <= 504);
  return is_passing ? StatusCode::kUnavailable : StatusCode::kUnknown;
}

}  // namespace

void ResponseHeaders::Add(std::string_view name, std::string_view value) {
  if (name == ":status") {
    http_status_ = NumberIn(value);
  } else if (name == "content-type") {
    has_grpc_content_ = value.starts_with("application/grpc");
  } else if (name == "grpc-status") {
    grpc_status_ = NumberIn(value);
  } else if (name == "grpc-message") {
    message_ = PercentDecode(value);
  } else {
    details_.Add(name, value);
  }
}

Status ResponseHeaders::ToStatus(absl::Time deadline) const {
  if (grpc_status_ == 0) return {};
  if (!grpc_status_) {
    return {CodeOfHttpStatus(http_status_),
            StrCat("the answer has HTTP status ", http_status_, " and no gRPC status",
                   http_status_ == 413 ? "; a proxy limits the size of requests" : "")};
  }
  const StatusCode code = wire::CodeFromNumber(*grpc_status_);
  // This end did not cancel. gRPC says so of a call that arrives as the server stops listening.
  if (code == StatusCode::kCancelled) return Dropped(deadline);
  return details_.ApplyTo({code, message_});
}

Status StatusOfReset(uint32_t error_code, absl::Time deadline) {
  if (error_code == NGHTTP2_REFUSED_STREAM) return Unavailable("it refused the call's stream");
  if (error_code == NGHTTP2_ENHANCE_YOUR_CALM) {
    return ResourceExhausted("the server was short of memory, and reset the call's stream");
  }
  return Dropped(deadline);
}

}  // namespace kernelserve::client::internal
