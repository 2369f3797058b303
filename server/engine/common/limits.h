// What the engine accepts. docs/protocol.md lists these for users.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace kernelserve::engine {

// Abseil's clock follows the wall clock, so deadlines and idle times use this monotonic one.
using Clock = std::chrono::steady_clock;

inline Clock::duration FromSeconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

inline double ToMicros(Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

// The hint on a refusal that waiting can cure. The engine lengthens it with the queue.
inline constexpr int32_t kLeastRetryMs = 10;

// A quarter of a limit is kept from any one client, so that its burst cannot shut the others out.
constexpr int64_t ClientShare(int64_t limit) { return limit / 4 * 3; }

struct Limits {
  // 0 is replaced by a share of the device's free memory.
  int64_t device_bytes = 0;
  // For admitted requests and their replies, and beyond that for messages that are still arriving.
  int64_t host_bytes = int64_t{1} << 30;
  int64_t arriving_bytes = int64_t{512} << 20;
  // 0 is replaced by device_bytes.
  int64_t session_bytes = 0;
  // Of all regions that are mapped and pinned.
  int64_t shared_bytes = int64_t{32} << 30;
  int64_t message_bytes = int64_t{64} << 20;

  int session_tensors = 100'000;
  int session_regions = 1024;
  int session_programs = 4096;
  int sessions = 4096;
  int steps = 131'072;
  int queued_jobs = 8192;
  int tuned_problems = 4096;
  int cached_steps = 4096;
  // The plans of stored programs: of one, of all, and their host memory.
  int program_plans = 128;
  int cached_plans = 1024;
  int64_t cached_plan_bytes = int64_t{512} << 20;
  int cached_graphs = 256;
  // Of all graphs together. The driver keeps memory for each launch, which no budget sees.
  int64_t cached_graph_steps = 262'144;
  int benchmark_runs = 10'000;  // For warm-ups and for samples.
  // Of the calls that run as one. The bytes are those of their inputs and outputs, and the seconds
  // the sum of their own estimates.
  int batch_calls = 256;
  int batch_rows = 4096;
  int batch_bytes = 64 << 20;
  double batch_seconds = 1;

  double request_seconds = 60;
  // A job that runs this much longer than a multiple of its estimate counts as a device fault.
  // 0 turns the watchdog off.
  double watchdog_seconds = 30;
  double session_idle_seconds = 1800;
  // An unsealed tensor that is not written to for this long is released.
  double upload_idle_seconds = 60;
  double graph_idle_seconds = 60;

  // Divides one budget between the two uses, so that four of the largest messages can arrive.
  void ShareOutHost(int64_t total_bytes) {
    arriving_bytes = total_bytes / 3;
    host_bytes = total_bytes - arriving_bytes;
    message_bytes = std::min(message_bytes, arriving_bytes / 4);
  }
};

}  // namespace kernelserve::engine
