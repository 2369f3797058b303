// What callers ask of the engine and get back, free of any wire format.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/core/kernel.h"
#include "kernels/core/random.h"
#include "server/engine/limits.h"
#include "server/engine/tensor_store.h"

namespace kernelserve::engine {

// Called once, on one of the engine's threads or from Engine::Help, and never from inside another
// call to the engine.
template <typename T>
using Callback = std::function<void(Result<T>)>;

// For an error that comes before any of a request has run. A shortage or an outage could also come
// afterwards, so those two get the reason that tells a client that it is safe to try again.
inline Status NotRun(const Status& status) {
  const bool retriable =
      status.code() == StatusCode::kResourceExhausted || status.code() == StatusCode::kUnavailable;
  return retriable ? status.WithReason(ErrorReason::kNotRun) : status;
}

enum class Priority : uint8_t { kLow, kNormal, kHigh };

// Which shared memory a caller may register and use.
enum class Sharing : uint8_t {
  kNone,
  kProven,  // Only a descriptor: a key or an IPC handle can be guessed.
  kAny,
};

// Who asks, and for how long the answer is wanted.
struct Caller {
  std::shared_ptr<Session> session;
  Clock::time_point arrival = Clock::now();
  Clock::time_point deadline = Clock::time_point::max();
  // Set through Engine::Cancel. One flag may serve many requests; null cannot be cancelled.
  std::shared_ptr<std::atomic<bool>> cancelled = nullptr;

  // The device's time is shared fairly between clients: the identity if there is one, else the
  // named session, else the peer's host.
  std::string client = {};
  Priority priority = Priority::kNormal;
  Sharing sharing = Sharing::kNone;
  // It calls Engine::Help right after the request is admitted, so no lane is woken for that.
  bool helps = false;
  // Marks the tensors that the request makes, for TensorStore::ReleaseByKeys.
  std::string release_key = {};

  Status CheckMayShare() const {
    if (sharing != Sharing::kNone) return {};
    return PermissionDenied(
        "shared memory is allowed only on the server's Unix socket (serve --socket), unless it "
        "runs with --share-over-network");
  }

  // An error once the answer is no longer wanted.
  Status StillWaiting(Clock::time_point now = Clock::now()) const {
    if (now >= deadline) return DeadlineExceeded("the deadline passed");
    if (cancelled && *cancelled) return Cancelled("the call was cancelled");
    return {};
  }
};

using BytePiece = std::span<const std::byte>;

// Bytes in ordinary host memory, in the pieces in which they arrived.
struct HostBytes {
  std::vector<BytePiece> pieces;
  std::shared_ptr<const void> owner;

  int64_t size() const {
    int64_t size = 0;
    for (const BytePiece piece : pieces) size += std::ssize(piece);
    return size;
  }
};

// Bytes in pinned memory, which count against the host budget until the owner dies.
struct PinnedBytes {
  BytePiece bytes;
  std::shared_ptr<const void> owner;
};

struct InlineInput {
  TensorSpec spec;
  uint32_t payload = 0;
};

struct ResidentInput {
  std::string handle;
};

struct StepOutputInput {
  uint32_t step = 0;
  std::string output = {};  // The first output when empty.
};

struct SharedTensor {
  TensorSpec spec;
  std::string region;
  uint64_t offset = 0;
};

// For benchmarks.
struct RandomInput {
  TensorSpec spec;
  RandomFill fill = {};
};

using Input = std::variant<InlineInput, ResidentInput, StepOutputInput, SharedTensor, RandomInput>;

enum class Delivery : uint8_t {
  kInline,
  kResident,
  kAuto,     // Inline while RunRequest::max_inline_bytes allows.
  kShared,   // Into OutputRequest::range.
  kDiscard,  // Computed, for a benchmark, but not returned.
};

struct RegionRange {
  std::string region;
  uint64_t offset = 0;
  std::optional<uint64_t> bytes = std::nullopt;  // To the region's end when absent.
};

struct OutputRequest {
  std::string name;  // Every default output when empty.
  Delivery delivery = Delivery::kInline;
  RegionRange range = {};
};

struct Step {
  std::string op;
  std::vector<std::pair<std::string, Input>> inputs = {};
  Attrs attrs = {};
  std::vector<OutputRequest> outputs = {};
  std::string kernel = {};
  bool tune = false;  // space="full".
};

inline Result<bool> ParseSpace(std::string_view space) {
  if (space.empty() || space == "heuristic" || space == "full") return space == "full";
  return InvalidArgument("space is ", Quote(space), "; expected heuristic or full");
}

struct RunRequest {
  std::vector<Step> steps;
  std::vector<HostBytes> payloads = {};
  uint64_t max_inline_bytes = 0;  // 0 lets the engine choose.
  // What the request holds in host memory besides its payloads.
  int64_t overhead_bytes = 0;
  bool profile = false;
};

inline Status CheckStepCount(const Limits& limits, int64_t steps) {
  if (steps >= 1 && steps <= limits.steps) return {};
  return InvalidArgument("the request has ", steps, " steps; expected 1 to ", limits.steps);
}

// Adds "step 2: " to an error, where the request has several.
inline Status InStep(size_t step, size_t steps, const Status& status) {
  return status.ok() || steps == 1 ? status : status.WithContext(StrCat("step ", step));
}

struct InlineOutput {
  TensorSpec spec;
  PinnedBytes data;
};

struct Output {
  std::string_view name;  // The registry's.
  std::variant<InlineOutput, TensorInfo, SharedTensor> value;
};

struct LaunchTime {
  std::string name;
  double micros = 0;
};

struct SectionTicks {
  std::string name;
  uint64_t ticks = 0;
};

struct StepResult {
  const Kernel* kernel = nullptr;
  std::string config;
  Cost cost;
  double kernel_us = 0;
  std::vector<Output> outputs = {};
  std::vector<LaunchTime> launches = {};  // For a profile.
  int candidates_timed = 0;
  std::vector<SectionTicks> sections = {};  // For a profile, in a profiling build.
};

struct Timing {
  double queue_us = 0;
  double upload_us = 0;
  double kernel_us = 0;
  double download_us = 0;
  double total_us = 0;
  bool overlapped = false;
};

struct RunResult {
  std::vector<StepResult> steps;
  Timing timing;
};

struct BenchmarkRequest {
  Step step;  // Its outputs only name what to compute; nothing is delivered.
  std::vector<HostBytes> payloads = {};
  int64_t overhead_bytes = 0;
  int64_t warmups = 3;
  int64_t samples = 20;
  bool warm_cache = false;
};

struct BenchmarkResult {
  const Kernel* kernel = nullptr;
  std::string config;
  Cost cost;
  int64_t workspace_bytes = 0;
  std::vector<double> samples_us = {};
  double median_us = 0;
};

struct ReadRequest {
  std::string handle;
  uint64_t offset = 0;
  std::optional<uint64_t> length = std::nullopt;
  std::optional<uint64_t> version = std::nullopt;
};

// A range of a tensor that stays as it is while this lives: later changes wait for it. It must
// not outlive the engine.
struct Snapshot {
  std::shared_ptr<const Tensor> tensor;
  ByteRange range;
  std::shared_ptr<void> turn;
};

}  // namespace kernelserve::engine
