// The server's one log, on stderr. docs/serve.md has the formats.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "server/rpc/options.h"

namespace kernelserve {

enum class LogFormat : uint8_t { kText, kJson };
enum class LogLevel : uint8_t { kInfo, kWarning, kError };
enum class LoggedCalls : uint8_t { kNone, kErrors, kAll };

struct Field {
  std::string_view name;
  std::variant<std::string_view, int64_t, double> value;
};

// One flat object, and a newline. It is valid, and ASCII, whatever the bytes: those that are not
// UTF-8 become U+FFFD.
std::string JsonLine(std::span<const Field> fields);

struct LogOptions {
  LogFormat format = LogFormat::kText;
  std::string device = {};  // Every line names it, unless it is empty.
  int descriptor = 2;
};

// Call it before anything is logged.
void ConfigureLog(LogOptions options);

// Never waits for stderr: lines queue for a thread of their own, and those that find the queue
// full are counted and dropped. Any bytes are safe in the message and the values. A field whose
// value is empty is left out. `event` is a fixed word, by which programs tell lines apart.
void Log(LogLevel level, std::string_view event, std::string_view message,
         std::initializer_list<Field> fields = {});

// As Log, for lines that callers can cause at will. They may fill only part of the queue, so that
// they cannot crowd out the line of a fault.
void LogBulk(LogLevel level, std::string_view event, std::string_view message,
             std::initializer_list<Field> fields = {});

// A line for each answered call, as RpcOptions::on_answer.
void LogCall(LoggedCalls which, const rpc::CallRecord& call);

// Waits until the queue is written, but gives up on a stderr that nobody reads.
void FlushLog();

}  // namespace kernelserve
