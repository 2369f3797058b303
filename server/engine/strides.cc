#include "server/engine/strides.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace kernelserve::engine {
namespace {

// Null unless the step's kernel follows the strides, within the scratch that is laid out for it.
std::shared_ptr<const PlannedKernel> PlanForViews(const DeviceInfo& device, const StepPlan& step,
                                                  std::map<int, Shape> views) {
  const auto& [kernel, dense] = *step.planned;
  const auto runs_backwards = [](const auto& view) { return std::ranges::min(view.second) < 0; };
  if (step.is_view || dense.packing || std::ranges::any_of(views, runs_backwards)) return nullptr;
  Problem problem = *step.problem;
  problem.strides = std::move(views);
  PlanOptions options = {.config = {}, .workspace_limit = dense.workspace_bytes};
  if (std::ranges::count(kernel->configs, dense.config) > 0) options.config = dense.config;
  Result<Plan> plan = PlanKernel(*kernel, problem, device, options);
  if (!plan.ok() || !plan->follows_strides || plan->config != dense.config ||
      plan->workspace_bytes > dense.workspace_bytes) {
    return nullptr;
  }
  return std::make_shared<const PlannedKernel>(PlannedKernel{kernel, *std::move(plan)});
}

}  // namespace

std::vector<int> FollowStrides(const DeviceInfo& device, InputStrides strides, ProgramPlan& plan) {
  std::vector<int> copied;
  std::map<size_t, std::shared_ptr<const PlannedKernel>> replanned;  // By step.
  for (size_t index = 0; index < plan.steps.size() && !strides.empty();) {
    const StepPlan& step = plan.steps[index];
    std::map<int, Shape> views;
    int last = kAbsent;
    for (int operand = 0; operand < std::ssize(step.inputs); ++operand) {
      for (const auto& [input, given] : strides) {
        if (step.inputs[operand] != plan.inputs[input]) continue;
        views[operand] = given;
        last = input;
      }
    }
    if (last != kAbsent) replanned[index] = PlanForViews(device, step, std::move(views));
    if (last == kAbsent || replanned[index]) {
      ++index;
      continue;
    }
    // A schema lists its main operands first. Earlier steps may read this one too, so start again.
    copied.push_back(last);
    strides.erase(last);
    replanned.clear();
    index = 0;
  }
  for (auto& [index, planned] : replanned) plan.steps[index].planned = std::move(planned);
  return copied;
}

}  // namespace kernelserve::engine
