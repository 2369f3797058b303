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

Status ProgramPlan::InOutput(const PlanOutput& output, const Status& status) const {
  if (status.ok()) return status;
  Status named = status.WithContext("output " + Quote(output.name));
  if (is_stored) return named;
  return InStep(output.step, named.WithContext(steps[output.step].problem->op->name));
}

std::string ProgramPlan::Describe() const {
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
