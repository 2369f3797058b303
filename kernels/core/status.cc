#include "kernelserve/status.h"

#include <algorithm>
#include <array>

namespace kernelserve {
namespace {

constexpr std::array<std::string_view, 6> kReasonNames = {
    "", "SESSION_LOST", "KERNEL_DECLINED", "NOT_RUN", "OUTPUT_UNSAFE", "PROGRAM_LOST"};

}  // namespace

std::string_view ErrorReasonName(ErrorReason reason) {
  return kReasonNames.at(static_cast<size_t>(reason));
}

ErrorReason ParseErrorReason(std::string_view name) {
  const auto* found = std::ranges::find(kReasonNames, name);
  if (found == kReasonNames.end()) return ErrorReason::kNone;
  return static_cast<ErrorReason>(found - kReasonNames.begin());
}

std::string_view StatusCodeName(StatusCode code) {
  static constexpr std::array<std::string_view, 17> kNames = {"OK",
                                                              "CANCELLED",
                                                              "UNKNOWN",
                                                              "INVALID_ARGUMENT",
                                                              "DEADLINE_EXCEEDED",
                                                              "NOT_FOUND",
                                                              "ALREADY_EXISTS",
                                                              "PERMISSION_DENIED",
                                                              "RESOURCE_EXHAUSTED",
                                                              "FAILED_PRECONDITION",
                                                              "ABORTED",
                                                              "OUT_OF_RANGE",
                                                              "UNIMPLEMENTED",
                                                              "INTERNAL",
                                                              "UNAVAILABLE",
                                                              "DATA_LOSS",
                                                              "UNAUTHENTICATED"};
  const auto index = static_cast<size_t>(code);
  return index < kNames.size() ? kNames[index] : "UNKNOWN";
}

std::string Quote(std::string_view text) {
  constexpr size_t kMaxShown = 200;
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string quoted = "'";
  for (const char c : text.substr(0, kMaxShown)) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '\'' || c == '\\') {
      quoted += {'\\', c};
    } else if (byte < 0x20 || byte >= 0x7f) {
      quoted += {'\\', 'x', kHex[byte >> 4], kHex[byte & 15]};
    } else {
      quoted += c;
    }
  }
  quoted += text.size() > kMaxShown ? "'..." : "'";
  return quoted;
}

Status Status::WithRetryAfterMs(int32_t milliseconds) const {
  Status hinted = *this;
  hinted.retry_after_ms_ = ok() ? 0 : milliseconds;
  return hinted;
}

Status Status::WithReason(ErrorReason reason) const {
  Status explained = *this;
  explained.reason_ = ok() ? ErrorReason::kNone : reason;
  return explained;
}

Status Status::WithContext(std::string_view context) const {
  Status longer = *this;
  if (!ok()) longer.message_ = StrCat(context, ": ", message_);
  return longer;
}

std::string Status::ToString() const {
  return ok() ? "OK" : StrCat(StatusCodeName(code_), ": ", message_);
}

std::ostream& operator<<(std::ostream& out, const Status& status) {
  return out << status.ToString();
}

}  // namespace kernelserve
