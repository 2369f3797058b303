// The second pass of planning: where everything goes, and whether it fits.
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <map>

#include "server/engine/plan/autotune.h"
#include "server/engine/plan/launch_timing.h"
#include "server/engine/plan/plan.h"
#include "server/engine/plan/scratch_layout.h"

namespace kernelserve::engine {
namespace {

constexpr double kFillFlopsPerElement = 500;  // A hash, a logarithm and a cosine, none vectorised.
constexpr double kLaunchSeconds = 2e-6;       // Even the smallest takes this long.

// Far beyond any device. Each size and each running sum is checked against it, so none overflows.
constexpr int64_t kAbsurdBytes = int64_t{1} << 56;

// A request that does not fit is still laid out to its end, so that the error gives its whole need.
class Placer {
 public:
  Placer(const Context& context, const Bindings& bindings, ProgramPlan& plan)
      : context_(context), bindings_(bindings), plan_(plan) {}

  Status Place() {
    KS_RETURN_IF_ERROR(CountNewTensors());
    available_ = std::max<int64_t>(context_.memory.unpromised_bytes() - promised_bytes_, 0);
    for (size_t i = 0; i < plan_.inputs.size(); ++i) {
      PlaceValue(plan_.inputs[i]);
      KS_RETURN_IF_ERROR(CheckCountable(0));
      const Binding& input = bindings_.inputs[i];
      if (!input.fill) continue;
      plan_.fill_seconds += kFillFlopsPerElement * static_cast<double>(input.spec.elements()) /
                            context_.device.f32_flops_per_second;
    }
    for (int i = 0; i < std::ssize(plan_.steps); ++i) {
      StepPlan& step = plan_.steps[i];
      if (!step.is_view) KS_RETURN_IF_ERROR(plan_.InStep(i, PlaceStep(i, step)));
      layout_.EndStep(i);
    }
    plan_.scratch_bytes = layout_.bytes();
    PlaceReports();
    plan_.device_bytes = NeededBytes();
    if (!Fits()) return Shortage(0);
    if (MayBeGraph()) {
      plan_.graphs = std::make_unique<GraphSet>(context_.memory.graphs(), std::ssize(plan_.steps));
    }
    return CheckEstimate(context_.limits, plan_.estimated_seconds);
  }

 private:
  Status CountNewTensors() {
    for (const PlanOutput& output : plan_.outputs) {
      if (output.delivery != Delivery::kResident) continue;
      const int64_t bytes = plan_.values[output.value].bytes;
      KS_RETURN_IF_ERROR(CheckCountable(bytes));
      promised_bytes_ += BlockBytes(bytes);
    }
    return {};
  }

  // What the host reads besides the outputs: the error words, and a loop's stop flag.
  void PlaceReports() {
    constexpr int64_t kWordBytes = sizeof(ErrorWord);
    ErrorWords& words = plan_.words;
    if (AssignErrorWords(plan_)) {
      words.offset = plan_.scratch_bytes + (words.gates * kWordBytes);
      plan_.scratch_bytes = *words.offset + (words.count() * kWordBytes);
    }
    words.reply_offset = plan_.reply_bytes;
    plan_.reply_bytes += words.count() * kWordBytes;
    if (plan_.loop && plan_.loop->stop != kAbsent) {
      plan_.loop->stop_reply_offset = plan_.reply_bytes;
      plan_.reply_bytes += plan_.values[plan_.loop->stop].bytes;
    }
  }

  // A graph cannot stop midway for the host, and one of a single step would save nothing.
  bool MayBeGraph() const {
    if (!plan_.is_stored || plan_.profile || plan_.autotunes) return false;
    const std::span may_follow_error =
        std::span(plan_.steps)
            .subspan(plan_.words.steps.empty() ? plan_.steps.size()
                                               : plan_.words.steps.front() + 1);
    return std::ranges::none_of(may_follow_error, WaitsForHost) &&
           std::ranges::count(plan_.steps, false, &StepPlan::is_view) > 1 &&
           BlockBytes(plan_.scratch_bytes) <= context_.memory.graphs().limit_bytes();
  }

  void PlaceValue(int index) {
    if (index == kAbsent || plan_.values[index].place != Place::kScratch) return;
    Value& value = plan_.values[index];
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
    plan_.cost.flops += step.problem->cost.flops;
    plan_.cost.bytes += step.problem->cost.bytes;
    if (step.tune && Fits()) Tune(step, workspace_limit);
    if (step.autotuning) return PlaceAutotuning(index, step, *step.autotuning);
    const Plan& plan = step.planned->plan;
    plan_.estimated_seconds += std::max(plan.estimated_seconds, kLaunchSeconds);
    KS_ASSIGN_OR_RETURN(step.workspace_offset, PlaceTemporary(plan.workspace_bytes, index));
    if (!plan.packing) return {};
    if (IsCacheable(step, *plan.packing)) return PlaceCachedPacking(step, *plan.packing);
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
    plan_.autotunes = true;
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
      if (value.place != Place::kTensor || value.changed()) return false;
      any = true;
    }
    return any;
  }

  Status PlaceCachedPacking(StepPlan& step, const Packing& packing) {
    ProgramPlan::CachedPacking cached = {{step.planned->kernel, packing.key, packing.bytes, {}},
                                         {}};
    for (const int input : packing.inputs) {
      if (step.inputs[input] == kAbsent) continue;
      cached.sources.push_back(plan_.values[step.inputs[input]].tensor.get());
      cached.key.sources.push_back({input, cached.sources.back()->id()});
    }
    const auto [known, is_new] = packings_.try_emplace(cached.key, plan_.packings.size());
    step.packing = known->second;
    if (!is_new) return {};
    KS_RETURN_IF_ERROR(CheckCountable(packing.bytes));
    packed_bytes_ += BlockBytes(packing.bytes);
    plan_.packings.push_back(std::move(cached));
    return {};
  }

  int64_t NeededBytes() const {
    const int64_t scratch_bytes = std::max(layout_.bytes(), plan_.scratch_bytes);
    return promised_bytes_ + BlockBytes(scratch_bytes) + packed_bytes_;
  }
  bool Fits() const { return NeededBytes() - promised_bytes_ <= available_; }

  Status CheckCountable(int64_t more_bytes) const {
    return more_bytes < kAbsurdBytes - NeededBytes() ? Status() : Shortage(more_bytes);
  }

  Status Shortage(int64_t more_bytes) const {
    return ResourceExhausted(
        "the request needs at least ", NeededBytes() + std::min(more_bytes, kAbsurdBytes),
        " bytes of device memory, but only ", context_.memory.unpromised_bytes(),
        " of the server's ", context_.limits.device_bytes, " are free");
  }

  const Context& context_;
  const Bindings& bindings_;
  ProgramPlan& plan_;
  ScratchLayout layout_;
  absl::flat_hash_set<std::string> autotuned_;
  std::map<PackedKey, int> packings_;
  int64_t promised_bytes_ = 0;  // For the outputs that become resident.
  int64_t available_ = 0;       // What those and the other resident tensors leave.
  int64_t packed_bytes_ = 0;    // Of the packings that go to the cache.
};

}  // namespace

Status PlacePlan(const Context& context, const Bindings& bindings, uint64_t max_inline_bytes,
                 ProgramPlan& plan) {
  KS_RETURN_IF_ERROR(PlacePorts(context, bindings, max_inline_bytes, plan));
  PlaceViews(plan);
  MarkConstantInputs(plan);
  return Placer(context, bindings, plan).Place();
}

}  // namespace kernelserve::engine
