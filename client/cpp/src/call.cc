#include "client/cpp/src/call.h"

#include <absl/strings/numbers.h>

#include <algorithm>

#include "proto/wire_channel.h"

namespace kernelserve::client::internal {

absl::Time DeadlineAfter(std::optional<Seconds> timeout) {
  constexpr Seconds kForever(1e9);  // Much more would overflow gRPC's clock.
  if (!timeout || !(*timeout < kForever)) return kNoDeadline;
  return absl::Now() + ToDuration(std::max(*timeout, Seconds(0)));
}

std::array<std::pair<std::string_view, std::string_view>, 3> CallHeaders::Metadata() const {
  return {{{wire::kSessionKey, session},
           {"authorization", authorization},
           {"traceparent", traceparent}}};
}

void ErrorDetails::Add(std::string_view name, std::string_view value) {
  if (name == wire::kReasonKey) reason_ = ParseErrorReason(value);
  if (name == wire::kRetryAfterKey && !absl::SimpleAtoi(std::string(value), &retry_after_ms_)) {
    retry_after_ms_ = 0;
  }
}

Status ErrorDetails::ApplyTo(const Status& status) const {
  return status.WithRetryAfterMs(std::max(retry_after_ms_, 0)).WithReason(reason_);
}

Status DeadlinePassed() { return DeadlineExceeded("the deadline passed"); }

Status Stalled(absl::Duration stall_timeout) {
  return DeadlineExceeded("the transfer made no progress for ",
                          absl::ToDoubleSeconds(stall_timeout), " s");
}

Status Dropped(absl::Time deadline) {
  // The server may end a call for its deadline just before this clock gets there.
  constexpr absl::Duration kClockSlack = absl::Milliseconds(20);
  if (absl::Now() >= deadline - kClockSlack) return DeadlinePassed();
  return Unavailable("the server dropped the call, as it does when it stops");
}

bool MayStillRun(const Status& status) {
  using enum StatusCode;
  constexpr std::array kCodes = {kCancelled,         kUnknown,  kDeadlineExceeded,
                                 kResourceExhausted, kInternal, kUnavailable};
  return status.reason() != ErrorReason::kNotRun && std::ranges::count(kCodes, status.code()) > 0;
}

bool IsProgramLost(const Status& status) { return status.reason() == ErrorReason::kProgramLost; }

Status MarkNotRun(const Status& status) {
  const StatusCode code = status.code();
  const bool is_ambiguous = code == StatusCode::kUnavailable ||
                            code == StatusCode::kResourceExhausted ||
                            code == StatusCode::kDeadlineExceeded;
  return is_ambiguous ? status.WithReason(ErrorReason::kNotRun) : status;
}

}  // namespace kernelserve::client::internal
