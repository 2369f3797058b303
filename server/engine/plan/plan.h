// Steps that are checked and ready to run, for one set of input shapes. A plan never changes once
// it is made, so any number of calls may share it. Making one touches no device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/core/registry.h"
#include "server/engine/common/context.h"
#include "server/engine/memory/graph_cache.h"
#include "server/engine/memory/packed_cache.h"
#include "server/engine/plan/bindings.h"
#include "server/engine/plan/request.h"
#include "server/engine/plan/step_cache.h"

namespace kernelserve::engine {

struct Program;

inline constexpr int kAbsent = -1;

constexpr bool IsIndex(DType dtype) { return dtype == DType::kI32 || dtype == DType::kI64; }

// Where kernels find a value.
enum class Place : uint8_t {
  kScratch,  // At `offset` in the job's block. A call's input or output is then copied.
  kReply,    // At `offset` in the reply's pinned memory.
  kTensor,   // In `tensor`, which the steps name.
  kInput,    // Where the call's input `index` lies.
  kOutput,   // Where the call's output `index` lies.
  kView,     // At `offset` in the value `index`, which is no view itself.
};

// A tensor that steps read or write.
struct Value {
  int64_t bytes = 0;
  int last_step = 0;  // The number of steps, for one that must outlast them.
  Place place = Place::kScratch;
  int index = kAbsent;
  int64_t offset = 0;
  std::shared_ptr<Tensor> tensor = nullptr;
  bool is_input = false;
  bool is_output = false;
  bool is_carried = false;    // A loop replaces this input after each round.
  int last_change = kAbsent;  // The last step that changes it in place.

  bool changed() const { return last_change != kAbsent; }
};

struct PlanOutput {
  std::string name;
  int step = 0;
  int index = 0;  // In the operator's schema.
  int value = 0;
  Delivery delivery = Delivery::kInline;  // Never kAuto once it is placed.
  bool automatic = false;                 // It was kAuto.
  int64_t reply_offset = 0;
};

// For a step whose kernel is chosen by timing.
struct Autotuning {
  std::string key;  // In the AutotuneCache.
  std::vector<PlannedKernel> candidates;
  ByteRange eviction = {};  // In scratch.
};

struct StepPlan {
  std::shared_ptr<const CachedStep> cached;
  const Problem* problem = nullptr;  // That of `cached`.
  std::string label;
  // Indices of values, in schema order.
  std::vector<int> inputs;
  std::vector<int> outputs;
  bool changes_input = false;
  bool tune = false;

  bool is_view = false;
  std::shared_ptr<const PlannedKernel> planned = nullptr;
  int64_t workspace_offset = 0;
  // Packed weights are cached when they come from tensors that the steps name and do not change.
  // This is then an index of ProgramPlan::packings. Otherwise they are made in scratch.
  int packing = kAbsent;
  std::optional<int64_t> packed_offset = std::nullopt;
  // Its winner runs in place of `planned`.
  std::optional<Autotuning> autotuning = std::nullopt;

  // As LaunchArgs::constant_inputs. The second are copied in before the steps, and only a graph's
  // start is sure to wait for all of that copy.
  uint32_t constant_inputs = 0;
  uint32_t copied_inputs = 0;
  // Its own error word, and the number of words before that one which it reads first.
  int word = kAbsent;
  int earlier_words = 0;

  // Its kernel may report a bad value, and leave its outputs unwritten.
  bool checks_values() const;
};

// Only steps that can fail, or pass a failure on, have an error word.
struct ErrorWords {
  std::vector<int> steps;  // Whose each word is.
  // In scratch. Without it they lie only in the reply, which saves a copy but is slow for kernels
  // to read.
  std::optional<int64_t> offset = std::nullopt;
  int64_t reply_offset = 0;
  // In a loop, some more words lie just before these, and tell the first change of a round how the
  // last round ended. They are a copy of its last `tail` words, and then its stop flag.
  int gates = 0;
  int tail = 0;

  // The other steps share one more, which only a faulty kernel writes.
  int spare() const { return static_cast<int>(steps.size()); }
  int count() const { return spare() + 1; }
};

struct LoopPlan {
  struct Carry {
    int input = 0;  // Of the call.
    int from = 0;   // A value.
  };

  std::vector<Carry> carries;
  int stop = kAbsent;  // A value.
  int64_t stop_reply_offset = 0;
  // A round may be enqueued before the host has seen how the one before it ended.
  bool runs_ahead = false;
};

struct ProgramPlan {
  struct Change {
    int step = 0;
    int value = 0;
  };
  struct CachedPacking {
    PackedKey key;  // Without the versions.
    std::vector<const Tensor*> sources;
  };

  bool is_stored = false;
  bool profile = false;
  std::vector<Value> values;
  std::vector<StepPlan> steps;
  std::vector<int> inputs;  // The values of the call's inputs.
  std::vector<PlanOutput> outputs;
  std::vector<Change> changes;  // In the steps' order.
  std::optional<LoopPlan> loop;
  int64_t batch_rows = 0;  // Along the batch axis, if its program has one.

  std::vector<CachedPacking> packings;
  ErrorWords words;
  int64_t scratch_bytes = 0;
  int64_t reply_bytes = 0;
  int64_t device_bytes = 0;  // Scratch, packed weights and new tensors.
  Cost cost;
  double estimated_seconds = 0;
  double fill_seconds = 0;  // Apart, since a benchmark fills once and runs many times.
  bool autotunes = false;
  // Null for a plan that cannot be a graph, or would gain nothing by it.
  std::unique_ptr<GraphSet> graphs;

  const TensorSpec& spec(const PlanOutput& output) const {
    return steps[output.step].problem->output(output.index);
  }
  // These add the step's or output's name to an error.
  Status InStep(size_t step, const Status& status) const {
    return engine::InStep(step, steps.size(), status, steps[step].label);
  }
  Status InOutput(const PlanOutput& output, const Status& status) const;
  // The operators and shapes, for the log.
  std::string Describe() const;
};

// A plan is made in two passes, so that a mistake anywhere in a request is reported before any
// shortage. The first checks each step, infers its shapes and links it to its inputs.
//
// This form is for steps that run once. It binds their inputs and outputs as it meets them.
Result<ProgramPlan> CheckRequest(const Context& context, const Caller& caller, RunRequest& request,
                                 Bindings& bindings);

struct ChosenOutput {
  int index = 0;  // Among the program's.
  Delivery delivery = Delivery::kInline;
};

Result<ProgramPlan> CheckProgram(const Context& context, const Program& program,
                                 std::span<const Binding> inputs,
                                 std::span<const ChosenOutput> outputs);

// The second decides where everything goes, picks the kernels and lays out scratch, within the
// limits on memory. Of the bindings it uses only their specs, their kinds and is_addressable.
Status PlacePlan(const Context& context, const Bindings& bindings, uint64_t max_inline_bytes,
                 ProgramPlan& plan);

// Parts of that pass, in their order.
Status PlacePorts(const Context& context, const Bindings& bindings, uint64_t max_inline_bytes,
                  ProgramPlan& plan);
void PlaceViews(ProgramPlan& plan);
void MarkConstantInputs(ProgramPlan& plan);
// Returns whether the words must be in device memory.
bool AssignErrorWords(ProgramPlan& plan);
// The host must read earlier error words before it launches this step.
bool WaitsForHost(const StepPlan& step);

// RESOURCE_EXHAUSTED for work that would keep the device for too long.
Status CheckEstimate(const Limits& limits, double seconds);

}  // namespace kernelserve::engine
