#include "server/log.h"

#include <absl/strings/ascii.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>
#include <absl/time/time.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <deque>
#include <functional>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>
#include <vector>

namespace kernelserve {
namespace {

constexpr size_t kBulkQueueBytes = 1 << 20;
constexpr size_t kQueueBytes = 2 * kBulkQueueBytes;
constexpr absl::Duration kFlushTime = absl::Seconds(1);
// A longer write to a pipe could be mixed with another process's.
constexpr size_t kLineBytes = PIPE_BUF;

struct Entry {
  LogLevel level;
  std::string_view event;
  std::string_view message;
  std::span<const Field> fields;
};

std::string_view NameOf(LogLevel level) {
  constexpr std::array<std::string_view, 3> kNames = {"info", "warning", "error"};
  return kNames[static_cast<size_t>(level)];
}

std::string Timestamp() {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", absl::Now(), absl::UTCTimeZone());
}

// Callers' text can neither start a line nor move a terminal's cursor.
std::string Printable(std::string_view text) {
  std::string printable(text);
  std::ranges::replace_if(printable, std::not_fn(absl::ascii_isprint), '?');
  return printable;
}

std::string TextOf(std::string_view value) {
  const auto is_plain = [](char c) { return absl::ascii_isgraph(c) && c != '\''; };
  return std::ranges::all_of(value, is_plain) ? std::string(value) : Quote(value);
}

std::string TextOf(double value) { return StrCat(value); }
std::string TextOf(int64_t value) { return std::to_string(value); }

void WriteAll(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd room = {.fd = descriptor, .events = POLLOUT};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

class Logger {
 public:
  // Never destroyed, as its thread may be stuck in a write when the process ends.
  static Logger& Get() {
    static Logger& logger = *new Logger;
    return logger;
  }

  void Configure(LogOptions options) { options_ = std::move(options); }

  void Add(const Entry& entry, size_t queue_bytes) {
    std::string line = Format(entry);
    const absl::MutexLock lock(&mutex_);
    if (queued_bytes_ + line.size() > queue_bytes) {
      ++dropped_;
      return;
    }
    Push(std::move(line));
  }

  void Flush() {
    const auto is_written = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return queued_bytes_ == 0;
    };
    const absl::MutexLock lock(&mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&is_written), kFlushTime);
  }

 private:
  Logger() {
    std::thread([this] { WriteForEver(); }).detach();
  }

  std::string Format(const Entry& entry, size_t value_bytes = kLineBytes / 2) const {
    const std::string time = options_.format == LogFormat::kJson ? Timestamp() : "";
    std::vector<Field> fields;
    if (options_.format == LogFormat::kJson) {
      fields = {{"time", time},
                {"level", NameOf(entry.level)},
                {"event", entry.event},
                {"message", entry.message.substr(0, value_bytes)},
                {"pid", int64_t{getpid()}}};
    }
    if (!options_.device.empty()) fields.push_back({"device", options_.device});
    for (Field field : entry.fields) {
      auto* text = std::get_if<std::string_view>(&field.value);
      if (text != nullptr) *text = text->substr(0, value_bytes);
      if (text == nullptr || !text->empty()) fields.push_back(field);
    }
    const std::string line =
        options_.format == LogFormat::kJson
            ? JsonLine(fields)
            : TextLine(entry.level, entry.message.substr(0, value_bytes), fields);
    return line.size() <= kLineBytes || value_bytes == 0 ? line : Format(entry, value_bytes / 2);
  }

  static std::string TextLine(LogLevel level, std::string_view message,
                              std::span<const Field> fields) {
    std::string line = "kernelserve: ";
    if (level != LogLevel::kInfo) line.append(NameOf(level)).append(": ");
    line += Printable(message);
    for (const Field& field : fields) {
      line.append(" ").append(field.name).append("=");
      line += std::visit([](auto value) { return TextOf(value); }, field.value);
    }
    return line + "\n";
  }

  void Push(std::string line) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    queued_bytes_ += line.size();
    lines_.push_back(std::move(line));
  }

  void ReportDrops() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const std::array<Field, 1> count = {{{"lines", std::exchange(dropped_, 0)}}};
    Push(Format({LogLevel::kWarning, "log_dropped", "stderr was read too slowly", count}));
  }

  [[noreturn]] void WriteForEver() {
    const auto has_lines = [this]()
                               ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !lines_.empty(); };
    const absl::MutexLock lock(&mutex_);
    while (true) {
      mutex_.Await(absl::Condition(&has_lines));
      const std::deque<std::string> lines = std::exchange(lines_, {});
      mutex_.Unlock();
      size_t bytes = 0;
      for (const std::string& line : lines) {
        WriteAll(options_.descriptor, line);
        bytes += line.size();
      }
      mutex_.Lock();
      queued_bytes_ -= bytes;
      if (dropped_ > 0) ReportDrops();
    }
  }

  LogOptions options_;

  absl::Mutex mutex_;
  std::deque<std::string> lines_ ABSL_GUARDED_BY(mutex_);
  size_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // With the lines that are being written.
  int64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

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

void ConfigureLog(LogOptions options) { Logger::Get().Configure(std::move(options)); }

void Log(LogLevel level, std::string_view event, std::string_view message,
         std::initializer_list<Field> fields) {
  Logger::Get().Add({level, event, message, fields}, kQueueBytes);
}

void LogBulk(LogLevel level, std::string_view event, std::string_view message,
             std::initializer_list<Field> fields) {
  Logger::Get().Add({level, event, message, fields}, kBulkQueueBytes);
}

void LogCall(LoggedCalls which, const rpc::CallRecord& call) {
  // Listing a name is how a client asks whether the server has it, so "no" is an answer.
  const bool answers_no = call.rpc == "ListTensors" && call.status.code() == StatusCode::kNotFound;
  const bool failed = !call.status.ok() && !answers_no;
  if (!failed && which != LoggedCalls::kAll) return;
  const bool our_fault = call.status.code() == StatusCode::kInternal;
  const LogLevel failure = our_fault ? LogLevel::kError : LogLevel::kWarning;
  LogBulk(failed ? failure : LogLevel::kInfo, "call", "call",
          {{"rpc", call.rpc},
           {"op", call.op},
           {"code", StatusCodeName(call.status.code())},
           {"seconds", call.seconds},
           {"request_id", call.request_id},
           {"trace_id", call.trace_id},
           {"span_id", call.span_id},
           {"identity", call.identity},
           {"peer", call.peer},
           {"error", call.status.message()}});
}

void FlushLog() { Logger::Get().Flush(); }

}  // namespace kernelserve
