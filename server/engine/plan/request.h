// What callers ask of the engine and get back, free of any wire format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/core/kernel.h"
#include "kernels/core/random.h"
#include "server/engine/common/limits.h"
#include "server/engine/memory/bytes.h"
#include "server/engine/schedule/caller.h"
#include "server/engine/store/tensor_store.h"

namespace kernelserve::engine {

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

// In a stored program's step: what each call binds to this name.
struct ProgramInput {
  std::string name;
};

using Input = std::variant<InlineInput, ResidentInput, StepOutputInput, SharedTensor, RandomInput,
                           ProgramInput>;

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
  std::string label = {};
};

inline Result<bool> ParseSpace(std::string_view space) {
  if (space.empty() || space == "heuristic" || space == "full") return space == "full";
  return InvalidArgument("space is ", Quote(space), "; expected heuristic or full");
}

struct ProgramOutput {
  std::string name;
  StepOutputInput source;
};

struct ProgramRequest {
  // They list no outputs. An InlineInput becomes a read-only constant that the program owns.
  std::vector<Step> steps;
  // With none, the last step's default outputs, under their own names.
  std::vector<ProgramOutput> outputs = {};
  std::vector<HostBytes> payloads = {};
  int64_t overhead_bytes = 0;
  // What a model says of its inputs, with -1 for any size. Only listed, and never enforced.
  NamedSpecs declared = {};
  bool payloads_are_mapped = false;  // From a file, so they count against no budget of the host's.
  // With it, calls that wait may run as one. Every input has this axis, but for those named here.
  std::optional<int64_t> batch_axis = std::nullopt;
  std::vector<std::string> unbatched_inputs = {};
};

struct ProgramCall {
  std::string program;  // A handle, or a model's name.
  // Each is an InlineInput, a ResidentInput or a SharedTensor.
  std::vector<std::pair<std::string, Input>> inputs = {};
  // By the program's names for them; an empty name stands for each. With none, all come inline.
  std::vector<OutputRequest> outputs = {};
  bool list_steps = false;  // Fills RunResult::steps, without times.
};

struct RunRequest {
  std::vector<Step> steps = {};  // Empty with `call`.
  std::vector<HostBytes> payloads = {};
  uint64_t max_inline_bytes = 0;  // 0 lets the engine choose.
  // What the request holds in host memory besides its payloads.
  int64_t overhead_bytes = 0;
  bool profile = false;
  std::optional<ProgramCall> call = std::nullopt;
};

struct LoopOptions {
  uint64_t rounds = 0;  // The most.
  // From an input's name to that of the output which feeds it after the first round.
  std::map<std::string, std::string> carry = {};
  std::string stop = {};  // A bool output. The round in which all of it is true is the last.
};

inline Status CheckStepCount(const Limits& limits, int64_t steps) {
  if (steps >= 1 && steps <= limits.steps) return {};
  return InvalidArgument("the request has ", steps, " steps; expected 1 to ", limits.steps);
}

// Adds "step 2: " or "step 2 'label': " to an error, unless the step is alone and has no label.
inline Status InStep(size_t step, size_t steps, const Status& status, std::string_view label) {
  if (status.ok() || (steps == 1 && label.empty())) return status;
  return status.WithContext(StrCat("step ", step, label.empty() ? "" : " " + Quote(label)));
}

struct InlineOutput {
  TensorSpec spec;
  PinnedBytes data;
};

struct Output {
  std::string name;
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
  std::string label = {};
};

struct Timing {
  double queue_us = 0;
  double upload_us = 0;
  double kernel_us = 0;
  double download_us = 0;
  double total_us = 0;
  bool overlapped = false;
  // For a program with a batch axis: the calls that ran as one, this one included, and their rows.
  // The upload, the kernel and the download are those of them all.
  int64_t batch_calls = 0;
  int64_t batch_rows = 0;

  // This call's part of a run, for sums over calls that should count the run once.
  double batch_share() const { return batch_calls > 1 ? 1 / static_cast<double>(batch_calls) : 1; }
};

// All of a stored program's steps together.
struct ProgramTotals {
  int64_t steps = 0;
  Cost cost;
};

struct RunResult {
  // For a program's call, only with `profile` or `list_steps`, and without their outputs.
  std::vector<StepResult> steps = {};
  Timing timing = {};
  // Those of a program's call, in the order asked for, or else in the program's.
  std::vector<Output> outputs = {};
  bool replayed = false;
  std::optional<ProgramTotals> program = std::nullopt;
};

// Gets each round of a loop that ran to its end, in order, on one of the engine's threads.
using RoundCallback = Callback<RunResult>;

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

}  // namespace kernelserve::engine
