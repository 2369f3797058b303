// The checks that requests and stored programs share, so that their errors read alike.
#pragma once

#include <string_view>
#include <utility>

#include "kernels/core/names.h"
#include "kernels/core/registry.h"
#include "server/engine/plan/request.h"

namespace kernelserve::engine {

inline constexpr size_t kMaxLabelBytes = 128;

// For a step's label, and a program's input or output.
inline Status CheckNameLength(std::string_view what, std::string_view name) {
  if (name.size() <= kMaxLabelBytes) return {};
  return InvalidArgument(what, " has ", name.size(), " bytes, above the limit of ", kMaxLabelBytes);
}

inline Status InInput(const OpDef& op, std::string_view input, const Status& status) {
  return status.ok() ? status : status.WithContext(StrCat(op.name, ": input ", Quote(input)));
}

inline Status CheckIsEarlier(const StepOutputInput& source, int64_t step) {
  if (std::cmp_less(source.step, step)) return {};
  return InvalidArgument("it names step ", source.step, ", which is not an earlier step");
}

inline Status NoSuchOutput(const OpDef& op, const StepOutputInput& source) {
  return InvalidArgument("step ", source.step, " has no such output; ", op.name,
                         "'s outputs are: ", JoinNames(op.outputs, &OutputDef::name));
}

// `op` is that of the step which `source` names.
inline Result<int> FindOutput(const OpDef& op, const StepOutputInput& source) {
  const int index = source.output.empty() ? 0 : op.OutputIndex(source.output);
  if (index < 0 || index >= std::ssize(op.outputs)) return NoSuchOutput(op, source);
  return index;
}

// `tensor` is null for an input that is not resident.
inline Status CheckMayChange(std::string_view input, const Tensor* tensor) {
  if (tensor == nullptr) {
    return InvalidArgument("input ", Quote(input),
                           " is changed in place, so it must be a resident tensor");
  }
  if (!tensor->preloaded()) return {};
  return FailedPrecondition("input ", Quote(input), " is changed in place, but tensor ",
                            Quote(tensor->info().handle), " is preloaded and read-only");
}

}  // namespace kernelserve::engine
