// Errors as values. The codes are gRPC's, so that a status crosses the wire unchanged, but
// nothing here needs gRPC or Abseil: the kernels and the client's headers stand alone.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace kernelserve {

enum class StatusCode : uint8_t {
  kOk = 0,
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kAlreadyExists = 6,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kOutOfRange = 11,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
  kUnauthenticated = 16,
};

// "INVALID_ARGUMENT" and so on.
std::string_view StatusCodeName(StatusCode code);

// What a program can act on when the code alone does not say enough. A message's wording may change
// with any release; a reason does not. docs/protocol.md lists them.
enum class ErrorReason : uint8_t {
  kNone = 0,
  kSessionLost,     // The server does not know the call's session, so it did nothing.
  kKernelDeclined,  // The kernel that the call names does not take the problem.
  kNotRun,          // The call was refused before any of it ran, so it is safe to send again.
  kOutputUnsafe,    // The server may still write to shared memory that the call named.
  kProgramLost,     // The server does not know the call's program, so it did nothing.
};

// "SESSION_LOST" and so on, as on the wire. Empty for kNone.
std::string_view ErrorReasonName(ErrorReason reason);
// kNone for a name that this release does not know.
ErrorReason ParseErrorReason(std::string_view name);

template <typename... Parts>
std::string StrCat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

// A user's text, made safe for a message or a log line: quoted, cut to a bounded length, and
// with control and non-ASCII bytes escaped.
std::string Quote(std::string_view text);

class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  const std::string& message() const { return message_; }

  // Above 0 when the same request may succeed after that wait, as on an overloaded server.
  int32_t retry_after_ms() const { return retry_after_ms_; }
  Status WithRetryAfterMs(int32_t milliseconds) const;

  ErrorReason reason() const { return reason_; }
  Status WithReason(ErrorReason reason) const;

  // The same error as "context: message". Success stays success.
  Status WithContext(std::string_view context) const;
  std::string ToString() const;

 private:
  StatusCode code_ = StatusCode::kOk;
  ErrorReason reason_ = ErrorReason::kNone;
  int32_t retry_after_ms_ = 0;
  std::string message_;
};

std::ostream& operator<<(std::ostream& out, const Status& status);

// A callable that builds an error of one code from the parts of its message.
template <StatusCode kCode>
struct ErrorMaker {
  template <typename... Parts>
  Status operator()(const Parts&... parts) const {
    return {kCode, StrCat(parts...)};
  }
};

inline constexpr ErrorMaker<StatusCode::kCancelled> Cancelled;
inline constexpr ErrorMaker<StatusCode::kInvalidArgument> InvalidArgument;
inline constexpr ErrorMaker<StatusCode::kDeadlineExceeded> DeadlineExceeded;
inline constexpr ErrorMaker<StatusCode::kNotFound> NotFound;
inline constexpr ErrorMaker<StatusCode::kAlreadyExists> AlreadyExists;
inline constexpr ErrorMaker<StatusCode::kPermissionDenied> PermissionDenied;
inline constexpr ErrorMaker<StatusCode::kResourceExhausted> ResourceExhausted;
inline constexpr ErrorMaker<StatusCode::kFailedPrecondition> FailedPrecondition;
inline constexpr ErrorMaker<StatusCode::kAborted> Aborted;
inline constexpr ErrorMaker<StatusCode::kOutOfRange> OutOfRange;
inline constexpr ErrorMaker<StatusCode::kUnimplemented> Unimplemented;
inline constexpr ErrorMaker<StatusCode::kInternal> Internal;
inline constexpr ErrorMaker<StatusCode::kUnavailable> Unavailable;
inline constexpr ErrorMaker<StatusCode::kUnauthenticated> Unauthenticated;

// A value, or the error that stands in its place. Dereference only when ok().
template <typename T>
class [[nodiscard]] Result {
 public:
  // NOLINTBEGIN(google-explicit-constructor): `return value;` and `return error;` are the point.
  template <typename U = T>
    requires(std::is_convertible_v<U, T> && !std::is_same_v<std::remove_cvref_t<U>, Result> &&
             !std::is_same_v<std::remove_cvref_t<U>, Status>)
  Result(U&& value) : value_(std::forward<U>(value)) {}
  Result(Status error)
      : status_(error.ok() ? Internal("a result was built from a success") : std::move(error)) {}
  // NOLINTEND(google-explicit-constructor)

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }

  // NOLINTBEGIN(bugprone-unchecked-optional-access): value() throws on misuse.
  T& operator*() & { return value_.value(); }
  const T& operator*() const& { return value_.value(); }
  T&& operator*() && { return std::move(value_).value(); }
  T* operator->() { return &value_.value(); }
  const T* operator->() const { return &value_.value(); }
  // NOLINTEND(bugprone-unchecked-optional-access)

 private:
  Status status_;
  std::optional<T> value_;
};

}  // namespace kernelserve

#define KS_RETURN_IF_ERROR(...)                                             \
  do {                                                                      \
    if (::kernelserve::Status ks_status = (__VA_ARGS__); !ks_status.ok()) { \
      return ks_status;                                                     \
    }                                                                       \
  } while (false)

#define KS_CONCAT_INNER(a, b) a##b
#define KS_CONCAT(a, b) KS_CONCAT_INNER(a, b)

// KS_ASSIGN_OR_RETURN(const Plan plan, MakePlan(...));
// NOLINTBEGIN(bugprone-macro-parentheses): `target` is a declaration.
#define KS_ASSIGN_OR_RETURN(target, ...)                                                      \
  auto KS_CONCAT(ks_result_, __LINE__) = (__VA_ARGS__);                                       \
  if (!KS_CONCAT(ks_result_, __LINE__).ok()) return KS_CONCAT(ks_result_, __LINE__).status(); \
  target = *std::move(KS_CONCAT(ks_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
