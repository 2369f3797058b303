// Where a call's own inputs and outputs go: whether kernels use them where they lie, or a copy.
#include <algorithm>

#include "server/engine/plan/launch_profile.h"
#include "server/engine/plan/plan.h"

namespace kernelserve::engine {
namespace {

// Under the 4 MiB that a stock gRPC client accepts.
constexpr int64_t kDefaultAutoBytes = int64_t{3} << 20;
constexpr int64_t kMostDirectBytes = 4096;
// A graph serves only calls whose tensors lie where they did when it was captured. So a stored
// program copies small ones through scratch, which takes a few microseconds, up to this much each
// way.
constexpr int64_t kMostStagedBytes = int64_t{4} << 20;
// Room in a reply for all but the payloads: for the whole, and for each step and each output.
constexpr int64_t kReplyFieldBytes = 2048;
constexpr int64_t kItemFieldBytes = 256;
constexpr int64_t kRegionNameBytes = 256;
// Twice the names leaves room for the times, and for every step's sections.
constexpr int64_t kProfileBytes = 2 * kMaxProfiledLaunches * kMaxLaunchNameBytes;
// A slow link, so that the estimate errs long.
constexpr double kHostBytesPerSecond = 2e9;

class PortPlacer {
 public:
  PortPlacer(const Context& context, const Bindings& bindings, ProgramPlan& plan)
      : context_(context), bindings_(bindings), plan_(plan) {}

  Status Place(uint64_t max_inline_bytes) {
    for (int i = 0; i < std::ssize(plan_.inputs); ++i) PlaceInput(i);
    staged_bytes_ = 0;
    reply_room_ = context_.limits.message_bytes - FieldBytes();
    auto_room_ = max_inline_bytes == 0 ? kDefaultAutoBytes
                                       : static_cast<int64_t>(std::min<uint64_t>(
                                             max_inline_bytes, context_.limits.message_bytes));
    first_fallible_ =
        std::ranges::find_if(plan_.steps, &StepPlan::checks_values) - plan_.steps.begin();
    // Outputs that must be inline go first, so that automatic ones get only what they leave.
    for (const bool automatic : {false, true}) {
      for (int i = 0; i < std::ssize(plan_.outputs); ++i) {
        if ((plan_.outputs[i].delivery == Delivery::kAuto) != automatic) continue;
        KS_RETURN_IF_ERROR(plan_.InOutput(plan_.outputs[i], PlaceOutput(i)));
      }
    }
    return {};
  }

 private:
  int64_t FieldBytes() const {
    int64_t bytes = kReplyFieldBytes + (plan_.profile ? kProfileBytes : 0);
    for (const StepPlan& step : plan_.steps) bytes += kItemFieldBytes + std::ssize(step.label);
    for (const PlanOutput& output : plan_.outputs) {
      bytes += kItemFieldBytes + (plan_.is_stored ? std::ssize(output.name) : 0) +
               (output.delivery == Delivery::kShared ? kRegionNameBytes : 0);
    }
    return bytes;
  }

  bool Stage(const Value& value) {
    if (!plan_.is_stored || value.bytes > kMostStagedBytes - staged_bytes_) return false;
    staged_bytes_ += value.bytes;
    return true;
  }

  void CountSharedCopy(const Binding& binding) {
    if (!binding.region) return;
    const bool on_device = binding.region->device_address() != nullptr;
    plan_.estimated_seconds +=
        static_cast<double>(binding.spec.bytes()) /
        (on_device ? context_.device.bytes_per_second / 4 : kHostBytesPerSecond);
  }

  void PlaceInput(int index) {
    const Binding& binding = bindings_.inputs[index];
    Value& value = plan_.values[plan_.inputs[index]];
    // A client could change an index between a kernel's check of it and its use.
    const bool is_safe = !binding.region || !IsIndex(binding.spec.dtype);
    if ((value.changed() && binding.tensor) ||
        (binding.is_addressable() && is_safe && !value.is_carried && !Stage(value))) {
      value.place = Place::kInput;
      value.index = index;
      return;
    }
    if (plan_.loop) value.last_step = static_cast<int>(plan_.steps.size());
    CountSharedCopy(binding);
  }

  Status PlaceOutput(int index) {
    PlanOutput& output = plan_.outputs[index];
    const Binding& binding = bindings_.outputs[index];
    Value& value = plan_.values[output.value];
    if (output.delivery == Delivery::kAuto) {
      const bool fits = value.bytes <= std::min(auto_room_, reply_room_);
      output.automatic = true;
      output.delivery = fits ? Delivery::kInline : Delivery::kResident;
      if (fits) auto_room_ -= value.bytes;
    }
    // After a bad index, kernels may compute on unwritten memory, which holds other clients' bytes.
    const bool may_share =
        binding.is_addressable() && !IsIndex(binding.spec.dtype) && output.step < first_fallible_;
    if (output.delivery == Delivery::kInline) {
      KS_RETURN_IF_ERROR(PlaceInReply(output, value));
    } else if ((output.delivery == Delivery::kResident || may_share) && !Stage(value)) {
      value.place = Place::kOutput;
      value.index = index;
    } else {
      CountSharedCopy(binding);
    }
    value.last_step = static_cast<int>(plan_.steps.size());
    return {};
  }

  Status PlaceInReply(PlanOutput& output, Value& value) {
    if (value.bytes > reply_room_) {
      return ResourceExhausted(plan_.spec(output), " takes ", value.bytes,
                               " bytes, which puts the reply above the limit of ",
                               context_.limits.message_bytes,
                               "; keep it resident, and read it in chunks");
    }
    reply_room_ -= value.bytes;
    output.reply_offset = plan_.reply_bytes;
    plan_.reply_bytes += RoundUp(value.bytes, kAlignment);
    // A copy costs more than a kernel's own few writes across the bus, unless a later step would
    // read them back or autotuning would time them. HIP's fast atomics do not work on host memory.
    if (value.bytes > 0 && value.bytes <= kMostDirectBytes && !plan_.is_stored &&
        !plan_.steps[output.step].tune && value.last_step == output.step &&
        context_.device.backend != Backend::kHip) {
      value.place = Place::kReply;
      value.offset = output.reply_offset;
    }
    return {};
  }

  const Context& context_;
  const Bindings& bindings_;
  ProgramPlan& plan_;
  int64_t first_fallible_ = 0;
  int64_t staged_bytes_ = 0;
  int64_t reply_room_ = 0;
  int64_t auto_room_ = 0;
};

}  // namespace

Status PlacePorts(const Context& context, const Bindings& bindings, uint64_t max_inline_bytes,
                  ProgramPlan& plan) {
  return PortPlacer(context, bindings, plan).Place(max_inline_bytes);
}

}  // namespace kernelserve::engine
