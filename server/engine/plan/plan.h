// A request that is checked and ready to run. Making one touches no device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/core/registry.h"
#include "server/engine/common/context.h"
#include "server/engine/plan/request.h"
#include "server/engine/plan/step_cache.h"
#include "server/engine/schedule/access_order.h"

namespace kernelserve::engine {

// A tensor that steps read or write: a resident one, a client's own device memory, or a piece of
// the job's scratch block or reply.
struct Value {
  int64_t bytes = 0;
  int last_step = 0;  // The number of steps, for one that is downloaded.
  std::shared_ptr<Tensor> tensor = nullptr;
  int64_t offset = 0;
  bool from_handle = false;
  bool changed = false;  // In place, by some step of this request.
  std::byte* in_region = nullptr;
  std::optional<int64_t> in_reply = std::nullopt;  // Its kernel writes it there, at this offset.

  std::byte* address(std::byte* scratch, std::byte* reply = nullptr) const {
    if (in_reply) return reply + *in_reply;
    if (in_region != nullptr) return in_region;
    return tensor ? tensor->data() : scratch + offset;
  }
};

inline constexpr int kAbsent = -1;

constexpr bool IsIndex(DType dtype) { return dtype == DType::kI32 || dtype == DType::kI64; }

struct DeliveredOutput {
  int index = 0;  // In the operator's schema.
  Delivery delivery = Delivery::kInline;
  int64_t reply_offset = 0;
  int shared = kAbsent;  // An index of RequestPlan::shared.
};

// A value that comes from a region, or goes to one. It is copied unless Value::in_region is set.
struct SharedValue {
  int value = 0;
  DType dtype = DType::kU8;
  std::shared_ptr<const Region> region;
  int64_t offset = 0;
  bool is_output = false;
  int step = 0;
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
  // Indices of values, in schema order.
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<DeliveredOutput> delivered = {};
  bool changes_input = false;
  bool tune = false;

  std::shared_ptr<const PlannedKernel> planned = nullptr;
  int64_t workspace_offset = 0;
  // Packed weights are cached when they come from resident tensors alone. Otherwise they are made
  // in scratch, at this offset.
  std::optional<int64_t> packed_offset = std::nullopt;
  // Its winner runs in place of `planned`.
  std::optional<Autotuning> autotuning = std::nullopt;

  // Its kernel may report a bad value, and leave its outputs unwritten.
  bool checks_values() const;
};

struct RequestPlan {
  struct Upload {
    int value = 0;
    HostBytes bytes;
  };
  struct Fill {
    int value = 0;
    RandomInput input;
  };

  std::vector<Value> values;
  std::vector<StepPlan> steps;
  std::vector<Upload> uploads;  // They lie at the start of scratch, in this order.
  std::vector<Fill> fills;
  std::vector<SharedValue> shared;
  bool profile = false;

  std::vector<std::shared_ptr<Tensor>> new_tensors;
  int64_t scratch_bytes = 0;
  int64_t reply_bytes = 0;
  double estimated_seconds = 0;
  double fill_seconds = 0;  // Apart, since a benchmark fills once and runs many times.

  Status InStep(size_t step, const Status& status) const {
    return engine::InStep(step, steps.size(), status);
  }
  std::vector<Access> Accesses() const;
  // Without the stream, the packed weights and the error word.
  LaunchArgs Arguments(const StepPlan& step, std::byte* scratch, std::byte* reply) const;
  // The operators and shapes, for the log.
  std::string Describe() const;
};

// A plan is made in two passes, so that a mistake anywhere in a request is reported before any
// shortage. This one checks each step, infers its shapes and links it to its inputs.
Result<RequestPlan> BindRequest(const Context& context, const Caller& caller, RunRequest& request);

// This one decides where outputs go, picks the kernels and lays out scratch, within the limits on
// memory.
Status PlaceRequest(const Context& context, Session& session, uint64_t max_inline_bytes,
                    RequestPlan& plan);

// Parts of those two passes. A shared output may not overlap another shared tensor.
Status CheckNoOverlap(const RequestPlan& plan);
// Decides which shared tensors kernels use where they lie.
void PlaceShared(const DeviceInfo& device, RequestPlan& plan);

// RESOURCE_EXHAUSTED for work that would keep the device for too long.
Status CheckEstimate(const Limits& limits, double seconds);

}  // namespace kernelserve::engine
