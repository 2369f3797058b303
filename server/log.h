// The server's one log, on stderr. docs/serve.md has the formats.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "server/json_line.h"

namespace kernelserve {

enum class LogFormat : uint8_t { kText, kJson };
enum class LogLevel : uint8_t { kInfo, kWarning, kError };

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

// Waits until the queue is written, but gives up on a stderr that nobody reads.
void FlushLog();

}  // namespace kernelserve
