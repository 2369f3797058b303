// Which steps need no launch, and which inputs stay the same while the steps run.
#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <algorithm>

#include "server/engine/plan/plan.h"

namespace kernelserve::engine {
namespace {

// What results and metrics name as a view's kernel. Like a registry's kernels, it never dies.
std::shared_ptr<const PlannedKernel> ViewKernel(const OpDef& op) {
  static auto* const mutex = new absl::Mutex;
  static auto* const known =
      new absl::flat_hash_map<std::string, std::shared_ptr<const PlannedKernel>>;
  const absl::MutexLock lock(mutex);
  std::shared_ptr<const PlannedKernel>& planned = (*known)[op.name];
  if (!planned) {
    planned = std::make_shared<const PlannedKernel>(
        PlannedKernel{new Kernel{.op = op.name, .name = "view"},
                      {.launch = [](const LaunchArgs&) { return Status(); }}});
  }
  return planned;
}

}  // namespace

void PlaceViews(ProgramPlan& plan) {
  for (int i = 0; i < std::ssize(plan.steps); ++i) {
    StepPlan& step = plan.steps[i];
    const OpDef& op = *step.problem->op;
    if (!op.view_offset || !step.cached->wanted_kernel().empty()) continue;
    Value& view = plan.values[step.outputs[0]];
    const std::optional<int64_t> start = op.view_offset(*step.problem);
    if (view.is_output || !start || *start % kAlignment != 0) continue;
    const Value& input = plan.values[step.inputs[0]];
    const bool is_nested = input.place == Place::kView;
    const int index = is_nested ? input.index : step.inputs[0];
    Value& base = plan.values[index];
    // A later change in place would show through a view, and must not.
    if (base.last_change > i) continue;
    base.last_step = std::max(base.last_step, view.last_step);
    view.place = Place::kView;
    view.index = index;
    view.offset = *start + (is_nested ? input.offset : 0);
    step.is_view = true;
    step.planned = ViewKernel(op);
  }
}

void MarkConstantInputs(ProgramPlan& plan) {
  for (StepPlan& step : plan.steps) {
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      if (step.inputs[i] == kAbsent) continue;
      const Value& input = plan.values[step.inputs[i]];
      const Value& base = input.place == Place::kView ? plan.values[input.index] : input;
      if (base.changed()) continue;
      if (base.place == Place::kTensor || base.place == Place::kInput) {
        step.constant_inputs |= 1U << i;
      } else if (base.is_input) {
        step.copied_inputs |= 1U << i;
      }
    }
  }
}

}  // namespace kernelserve::engine
