// The second pass of planning: where everything goes, and whether it fits.
#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "server/engine/plan/autotune.h"
#include "server/engine/plan/launch_profile.h"
#include "server/engine/plan/launch_timing.h"
#include "server/engine/plan/plan.h"
#include "server/engine/plan/scratch_layout.h"

namespace kernelserve::engine {
namespace {

// Under the 4 MiB that a stock gRPC client accepts.
constexpr int64_t kDefaultAutoBytes = int64_t{3} << 20;
constexpr int64_t kMostDirectBytes = 4096;
// Room in a reply for all but the payloads: for the whole, and for each step and each output.
constexpr int64_t kReplyFieldBytes = 2048;
constexpr int64_t kItemFieldBytes = 256;
constexpr double kFillFlopsPerElement = 500;  // A hash, a logarithm and a cosine, none vectorised.
constexpr int64_t kRegionNameBytes = 256;
// Twice the names leaves room for the times, and for every step's sections.
constexpr int64_t kProfileBytes = 2 * kMaxProfiledLaunches * kMaxLaunchNameBytes;

// Far beyond any device. Each size and each running sum is checked against it, so none overflows.
constexpr int64_t kAbsurdBytes = int64_t{1} << 56;

// A request that does not fit is still laid out to its end, so that the error gives its whole need.
class Placer {
 public:
  Placer(const Context& context, Session& session, RequestPlan& plan)
      : context_(context), session_(session), plan_(plan) {}

  Status Place(uint64_t max_inline_bytes) {
    KS_RETURN_IF_ERROR(PlaceDeliveries(max_inline_bytes));
    PlaceShared(context_.device, plan_);
    available_ = context_.memory.unpromised_bytes();
    for (const RequestPlan::Upload& upload : plan_.uploads) PlaceValue(upload.value);
    for (const RequestPlan::Fill& fill : plan_.fills) {
      PlaceValue(fill.value);
      plan_.fill_seconds += kFillFlopsPerElement * static_cast<double>(fill.input.spec.elements()) /
                            context_.device.f32_flops_per_second;
      KS_RETURN_IF_ERROR(CheckCountable(0));
    }
    for (const SharedValue& shared : plan_.shared) {
      if (shared.is_output) continue;
      PlaceValue(shared.value);
      KS_RETURN_IF_ERROR(CheckCountable(0));
    }
    for (int i = 0; i < std::ssize(plan_.steps); ++i) {
      KS_RETURN_IF_ERROR(plan_.InStep(i, PlaceStep(i, plan_.steps[i])));
      layout_.EndStep(i);
    }
    if (!Fits()) return Shortage(0);
    plan_.scratch_bytes = layout_.bytes();
    return CheckEstimate(context_.limits, plan_.estimated_seconds);
  }

 private:
  // Outputs that must be inline go first, so that automatic ones get only what they leave.
  Status PlaceDeliveries(uint64_t max_inline_bytes) {
    reply_room_ =
        context_.limits.message_bytes - kReplyFieldBytes - (plan_.profile ? kProfileBytes : 0);
    reply_room_ -=
        kRegionNameBytes * std::ranges::count(plan_.shared, true, &SharedValue::is_output);
    for (const StepPlan& step : plan_.steps) {
      reply_room_ -= kItemFieldBytes * (1 + std::ssize(step.delivered));
    }
    auto_room_ = max_inline_bytes == 0 ? kDefaultAutoBytes
                                       : static_cast<int64_t>(std::min<uint64_t>(
                                             max_inline_bytes, context_.limits.message_bytes));
    for (const bool automatic : {false, true}) {
      for (size_t i = 0; i < plan_.steps.size(); ++i) {
        for (DeliveredOutput& output : plan_.steps[i].delivered) {
          if ((output.delivery == Delivery::kAuto) != automatic) continue;
          KS_RETURN_IF_ERROR(plan_.InStep(i, PlaceDelivery(plan_.steps[i], output)));
        }
      }
    }
    return {};
  }

  Status PlaceDelivery(const StepPlan& step, DeliveredOutput& output) {
    if (output.delivery == Delivery::kShared) return {};
    const OpDef& op = *step.problem->op;
    const TensorSpec& spec = step.problem->output(output.index);
    Value& value = plan_.values[step.outputs[output.index]];
    const auto in_output = [&](const Status& status) {
      return status.WithContext(StrCat(op.name, ": output '", op.outputs[output.index].name, "'"));
    };
    const bool automatic = output.delivery == Delivery::kAuto;
    if (automatic) {
      const bool fits = value.bytes <= std::min(auto_room_, reply_room_);
      output.delivery = fits ? Delivery::kInline : Delivery::kResident;
      if (fits) auto_room_ -= value.bytes;
    }
    if (output.delivery == Delivery::kResident) {
      const int64_t block_bytes = BlockBytes(value.bytes);
      if (block_bytes > context_.memory.unpromised_bytes()) {
        // It is counted as if it lay in scratch until the end.
        value.last_step = static_cast<int>(plan_.steps.size());
        output_is_short_ = true;
        return {};
      }
      Result<std::shared_ptr<Tensor>> tensor = context_.store.NewTensor(session_, spec, automatic);
      if (!tensor.ok()) return in_output(tensor.status());
      promised_bytes_ += block_bytes;
      value.tensor = plan_.new_tensors.emplace_back(*std::move(tensor));
      return {};
    }
    if (value.bytes > reply_room_) {
      return in_output(ResourceExhausted(
          spec, " takes ", value.bytes, " bytes, which puts the reply above the limit of ",
          context_.limits.message_bytes, "; keep it resident, and read it in chunks"));
    }
    reply_room_ -= value.bytes;
    output.reply_offset = plan_.reply_bytes;
    plan_.reply_bytes += RoundUp(value.bytes, kAlignment);
    if (MayWriteToReply(step, value)) value.in_reply = output.reply_offset;
    value.last_step = static_cast<int>(plan_.steps.size());
    return {};
  }

  // A copy costs more than a kernel's own few writes across the bus, unless a later step would
  // read them back or autotuning would time them. HIP's fast atomics do not work on host memory.
  bool MayWriteToReply(const StepPlan& step, const Value& value) const {
    return value.bytes > 0 && value.bytes <= kMostDirectBytes && !step.tune &&
           value.last_step == &step - plan_.steps.data() &&
           context_.device.backend != Backend::kHip;
  }

  void PlaceValue(int index) {
    if (index == kAbsent) return;
    Value& value = plan_.values[index];
    if (value.tensor || value.in_region != nullptr || value.in_reply) return;
    value.offset = layout_.Place(value.bytes, value.last_step);
  }

  Status PlaceStep(int index, StepPlan& step) {
    for (const int output : step.outputs) PlaceValue(output);
    KS_RETURN_IF_ERROR(CheckCountable(0));
    // A quarter is left for packed weights and for the rounding of blocks.
    const int64_t workspace_limit = std::max<int64_t>(available_ - layout_.live_end(), 0) / 4 * 3;
    auto planned = step.cached->Select(context_.registry, context_.device, workspace_limit);
    if (!planned.ok()) return Fits() ? planned.status() : Shortage(0);
    step.planned = *std::move(planned);
    if (step.tune && Fits()) Tune(step, workspace_limit);
    if (step.autotuning) return PlaceAutotuning(index, step, *step.autotuning);
    const Plan& plan = step.planned->plan;
    plan_.estimated_seconds += plan.estimated_seconds;
    KS_ASSIGN_OR_RETURN(step.workspace_offset, PlaceTemporary(plan.workspace_bytes, index));
    if (!plan.packing) return {};
    if (IsCacheable(step, *plan.packing)) {
      KS_RETURN_IF_ERROR(CheckCountable(plan.packing->bytes));
      packed_bytes_ = std::max(packed_bytes_, plan.packing->bytes);
      return {};
    }
    KS_ASSIGN_OR_RETURN(step.packed_offset, PlaceTemporary(plan.packing->bytes, index));
    return {};
  }

  // Takes the known winner, or else sets up autotuning. A step that changes an input cannot be run
  // twice, so it keeps the usual choice.
  void Tune(StepPlan& step, int64_t workspace_limit) {
    const std::string& wanted = step.cached->wanted_kernel();
    if (step.changes_input || wanted.find(':') != std::string::npos) return;
    std::string key = wanted + " " + step.problem->ToString();
    if (const std::optional<std::string> winner = context_.autotuned.Find(key)) {
      Result<PlannedKernel> planned =
          context_.registry.Select(*step.problem, context_.device, *winner, workspace_limit);
      if (planned.ok() && planned->plan.workspace_bytes <= workspace_limit) {
        step.planned = std::make_shared<const PlannedKernel>(*std::move(planned));
      }
      return;
    }
    std::vector<PlannedKernel> candidates =
        FindCandidates(context_.registry, *step.problem, context_.device, *step.planned,
                       !wanted.empty(), workspace_limit);
    if (candidates.size() > 1) step.autotuning = {std::move(key), std::move(candidates)};
  }

  Status PlaceAutotuning(int index, StepPlan& step, Autotuning& autotuning) {
    int64_t workspace_bytes = 0;
    int64_t packed_bytes = 0;
    for (const auto& [kernel, plan] : autotuning.candidates) {
      workspace_bytes = std::max(workspace_bytes, plan.workspace_bytes);
      if (plan.packing) packed_bytes = std::max(packed_bytes, plan.packing->bytes);
    }
    plan_.estimated_seconds += step.planned->plan.estimated_seconds;
    if (autotuned_.insert(autotuning.key).second) {
      plan_.estimated_seconds += AutotuneSeconds(autotuning.candidates, context_.device);
    }
    KS_ASSIGN_OR_RETURN(step.workspace_offset, PlaceTemporary(workspace_bytes, index));
    KS_ASSIGN_OR_RETURN(step.packed_offset, PlaceTemporary(packed_bytes, index));
    // Where memory is short, timing with a warm cache is better than refusing.
    const int64_t eviction_bytes = EvictionBytes(context_.device);
    if (BlockBytes(layout_.bytes() + eviction_bytes) <= available_) {
      autotuning.eviction.begin = layout_.Place(eviction_bytes, index);
      autotuning.eviction.end = autotuning.eviction.begin + eviction_bytes;
    }
    return {};
  }

  Result<int64_t> PlaceTemporary(int64_t bytes, int step) {
    if (bytes < 0) return Internal("a kernel asked for ", bytes, " bytes");
    KS_RETURN_IF_ERROR(CheckCountable(bytes));
    return layout_.Place(bytes, step);
  }

  bool IsCacheable(const StepPlan& step, const Packing& packing) const {
    bool any = false;
    for (const int input : packing.inputs) {
      if (step.inputs[input] == kAbsent) continue;
      const Value& value = plan_.values[step.inputs[input]];
      if (!value.from_handle || value.changed) return false;
      any = true;
    }
    return any;
  }

  int64_t RunningBytes() const { return BlockBytes(layout_.bytes()) + packed_bytes_; }
  bool Fits() const { return !output_is_short_ && RunningBytes() <= available_; }

  Status CheckCountable(int64_t more_bytes) const {
    return more_bytes < kAbsurdBytes - layout_.bytes() ? Status() : Shortage(more_bytes);
  }

  Status Shortage(int64_t more_bytes) const {
    const int64_t needed = promised_bytes_ + RunningBytes() + std::min(more_bytes, kAbsurdBytes);
    return ResourceExhausted("the request needs at least ", needed,
                             " bytes of device memory, but only ", available_ + promised_bytes_,
                             " of the server's ", context_.limits.device_bytes, " are free");
  }

  const Context& context_;
  Session& session_;
  RequestPlan& plan_;
  ScratchLayout layout_;
  absl::flat_hash_set<std::string> autotuned_;
  int64_t available_ = 0;       // What resident tensors leave, this request's outputs included.
  int64_t promised_bytes_ = 0;  // For those outputs.
  int64_t packed_bytes_ = 0;    // The largest packing that goes to the cache.
  bool output_is_short_ = false;
  int64_t reply_room_ = 0;
  int64_t auto_room_ = 0;
};

}  // namespace

Status PlaceRequest(const Context& context, Session& session, uint64_t max_inline_bytes,
                    RequestPlan& plan) {
  return Placer(context, session, plan).Place(max_inline_bytes);
}

}  // namespace kernelserve::engine
