#include "server/engine/plan/addresses.h"

#include <algorithm>

namespace kernelserve::engine {

std::byte* Addresses::Of(int value) const {
  if (value == kAbsent) return nullptr;
  const Value* found = &plan.values[value];
  int64_t start = 0;
  if (found->place == Place::kView) {
    start = found->offset;
    found = &plan.values[found->index];
  }
  switch (found->place) {
    case Place::kReply:
      return reply + found->offset + start;
    case Place::kTensor:
      return found->tensor->data() + start;
    case Place::kInput:
      return bindings.inputs[found->index].device_address() + start;
    case Place::kOutput:
      return bindings.outputs[found->index].device_address() + start;
    default:
      return scratch + found->offset + start;
  }
}

ErrorWord* Addresses::ErrorWords() const {
  return reinterpret_cast<ErrorWord*>(plan.words.offset ? scratch + *plan.words.offset
                                                        : reply + plan.words.reply_offset);
}

LaunchArgs Addresses::Arguments(Stream& stream, size_t index) const {
  const StepPlan& step = plan.steps[index];
  ErrorWord* const own = ErrorWords() + (step.word == kAbsent ? plan.words.spare() : step.word);
  LaunchArgs args = {.stream = &stream,
                     .workspace = scratch + step.workspace_offset,
                     .error = own,
                     .earlier = {own - step.earlier_words, step.earlier_words}};
  const auto address = [&](int value) { return Of(value); };
  std::ranges::transform(step.inputs, args.inputs.begin(), address);
  std::ranges::transform(step.outputs, args.outputs.begin(), address);
  if (step.packed_offset) args.packed = scratch + *step.packed_offset;
  return args;
}

}  // namespace kernelserve::engine
