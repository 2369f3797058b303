// What a gRPC call consists of, and how it can end, whether a link or a channel carries it.
#pragma once

#include <absl/time/clock.h>
#include <absl/time/time.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "kernelserve/client/options.h"
#include "kernelserve/status.h"

namespace kernelserve::client::internal {

inline constexpr absl::Time kNoDeadline = absl::InfiniteFuture();

inline absl::Duration ToDuration(Seconds seconds) { return absl::Seconds(seconds.count()); }

// kNoDeadline when there is no timeout.
absl::Time DeadlineAfter(std::optional<Seconds> timeout);

// What a call sends before its messages.
struct CallHeaders {
  const char* path = nullptr;
  std::string session;  // Empty names none.
  absl::Time deadline = kNoDeadline;
  std::string authorization = {};
  std::string traceparent = {};

  // Names and values. An empty value is not to be sent.
  std::array<std::pair<std::string_view, std::string_view>, 3> Metadata() const;
};

// The trailing metadata that a server adds to an error.
class ErrorDetails {
 public:
  // Ignores any other metadata.
  void Add(std::string_view name, std::string_view value);
  Status ApplyTo(const Status& status) const;

 private:
  int32_t retry_after_ms_ = 0;
  ErrorReason reason_ = ErrorReason::kNone;
};

// The ways in which a call ends without the server's answer.
Status DeadlinePassed();
Status Stalled(absl::Duration stall_timeout);
// The server cut the call off. Around the deadline, that is taken to be the cause.
Status Dropped(absl::Time deadline = kNoDeadline);

// Whether the request may be running, or still on its way, although its call has failed.
bool MayStillRun(const Status& status);

// The server does not have the program that the request names, so nothing ran.
bool IsProgramLost(const Status& status);

// For an error that came before the request was sent. Adds NOT_RUN where the code leaves that open.
Status MarkNotRun(const Status& status);

}  // namespace kernelserve::client::internal
