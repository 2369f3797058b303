#include "server/engine/plan/plan.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>

namespace kernelserve::engine {

bool StepPlan::checks_values() const {
  const auto is_index = [](const auto& spec) { return spec && IsIndex(spec->dtype); };
  return problem->op->describe_error != nullptr &&
         (!problem->op->checks_only_indices || std::ranges::any_of(problem->inputs, is_index));
}

std::vector<Access> RequestPlan::Accesses() const {
  std::vector<Access> accesses;
  for (const Value& value : values) {
    if (value.from_handle) accesses.push_back({value.tensor->id(), value.changed});
  }
  // As reads: they are ordered only against the region's unregistering.
  for (const SharedValue& value : shared) accesses.push_back({value.region->id(), false});
  return accesses;
}

LaunchArgs RequestPlan::Arguments(const StepPlan& step, std::byte* scratch,
                                  std::byte* reply) const {
  const auto address = [&](int value) {
    return value == kAbsent ? nullptr : values[value].address(scratch, reply);
  };
  LaunchArgs args = {.workspace = scratch + step.workspace_offset};
  std::ranges::transform(step.inputs, args.inputs.begin(), address);
  std::ranges::transform(step.outputs, args.outputs.begin(), address);
  if (step.packed_offset) args.packed = scratch + *step.packed_offset;
  return args;
}

std::string RequestPlan::Describe() const {
  constexpr size_t kShown = 8;
  const std::span shown = std::span(steps).first(std::min(steps.size(), kShown));
  const std::string text = absl::StrJoin(shown, "; ", [](std::string* out, const StepPlan& step) {
    absl::StrAppend(out, step.problem->ToString(), " on ", step.planned->kernel->name);
  });
  return steps.size() > kShown ? StrCat(text, "; and ", steps.size() - kShown, " more") : text;
}

Status CheckEstimate(const Limits& limits, double seconds) {
  if (seconds <= limits.request_seconds) return {};
  return ResourceExhausted("the request would run for about ", seconds,
                           " seconds, above the server's limit of ", limits.request_seconds,
                           "; split it up, or raise the limit");
}

}  // namespace kernelserve::engine
