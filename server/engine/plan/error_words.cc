// How a failure reaches the steps that change tensors, with no wait on the host.
//
// The words lie in the steps' order. A changing step reads those since the last changing step, that
// one's included, and marks its own if it skips. So each reads few words, and none is missed.
#include <algorithm>

#include "server/engine/plan/plan.h"

namespace kernelserve::engine {
namespace {

// A kernel with nothing to do may launch nothing, and then passes no failure on.
bool SurelyLaunches(const StepPlan& step) {
  return std::ranges::none_of(step.problem->inputs,
                              [](const auto& spec) { return spec && spec->elements() == 0; });
}

// Returns whether the loop needs gate words.
bool DecideRunAhead(ProgramPlan& plan, LoopPlan& loop) {
  const bool has_stop = loop.stop != kAbsent;
  // A gate is a copy of the flag, so it cannot tell whether all of several values are true.
  const bool stop_is_gate = !has_stop || plan.values[loop.stop].bytes == 1;
  loop.runs_ahead =
      std::ranges::none_of(plan.steps, WaitsForHost) && (plan.changes.empty() || stop_is_gate);
  return loop.runs_ahead && !plan.changes.empty() &&
         (has_stop || std::ranges::any_of(plan.steps, &StepPlan::checks_values));
}

}  // namespace

bool WaitsForHost(const StepPlan& step) {
  return step.autotuning || (step.changes_input && !step.planned->plan.skips_after_error);
}

bool AssignErrorWords(ProgramPlan& plan) {
  ErrorWords& words = plan.words;
  const bool gated = plan.loop && DecideRunAhead(plan, *plan.loop);
  std::vector<StepPlan*> gate_readers;
  bool any_reads = false;
  int first_unread = kAbsent;  // Until a step has passed on all before it.
  for (int i = 0; i < std::ssize(plan.steps); ++i) {
    StepPlan& step = plan.steps[i];
    const bool reads = step.changes_input && !WaitsForHost(step) && (gated || !words.steps.empty());
    if (!reads && !step.checks_values()) continue;
    step.word = static_cast<int>(words.steps.size());
    words.steps.push_back(i);
    if (!reads) continue;
    any_reads = true;
    step.earlier_words = step.word - std::max(first_unread, 0);
    if (first_unread == kAbsent) gate_readers.push_back(&step);
    if (SurelyLaunches(step)) first_unread = step.word;
  }
  if (gated) {
    words.tail = static_cast<int>(words.steps.size()) - std::max(first_unread, 0);
    words.gates = words.tail + (plan.loop->stop != kAbsent ? 1 : 0);
    for (StepPlan* step : gate_readers) step->earlier_words += words.gates;
  }
  // A graph needs addresses that outlast the reply.
  return any_reads || plan.is_stored;
}

}  // namespace kernelserve::engine
