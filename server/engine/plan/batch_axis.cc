#include "server/engine/plan/batch_axis.h"

#include <algorithm>
#include <utility>

#include "kernels/core/rows.h"
#include "server/engine/plan/cache_key.h"

namespace kernelserve::engine {
namespace {

// An input without the batch axis is compared by its bytes, up to this size.
constexpr int64_t kMostComparedBytes = 4096;

Status MarkBatchedInputs(const ProgramRequest& request, Program& program) {
  for (ProgramInfo::Input& input : program.info.inputs) input.batched = true;
  for (const std::string& name : request.unbatched_inputs) {
    const auto input = program.input_indices.find(name);
    if (input == program.input_indices.end()) {
      return InvalidArgument("input ", Quote(name),
                             " is said to be unbatched, but no step uses it");
    }
    program.info.inputs[input->second].batched = false;
  }
  return {};
}

// The earlier steps must have been linked.
bool HasBatchAxis(const Program& program, const Input& input) {
  if (const auto* bound = std::get_if<ProgramInput>(&input)) {
    return program.info.inputs[program.input_indices.at(bound->name)].batched;
  }
  const auto* source = std::get_if<StepOutputInput>(&input);
  return source != nullptr && program.batched_inputs[source->step] != 0;
}

Status LinkBatchedStep(const Step& step, const OpDef& op, Program& program) {
  uint32_t batched = 0;
  for (const auto& [name, input] : step.inputs) {
    const int index = op.InputIndex(name);
    // A batch that fails is run again, call by call, which would repeat the change.
    if (op.inputs[index].in_place) {
      return InvalidArgument(op.name, ": it changes input '", name,
                             "' in place, which a program with a batch axis may not do");
    }
    if (HasBatchAxis(program, input)) batched |= 1U << index;
  }
  program.batched_inputs.push_back(batched);
  return batched == 0 ? Status() : CheckMayKeepRowsApart(op, step.attrs, batched);
}

Result<int64_t> CountBatchRows(const Program& program, std::span<const Binding> inputs) {
  const std::vector<ProgramInfo::Input>& defs = program.info.inputs;
  const size_t first = std::ranges::find(defs, true, &ProgramInfo::Input::batched) - defs.begin();
  for (size_t i = first; i < defs.size(); ++i) {
    const TensorSpec& spec = inputs[i].spec;
    if (!defs[i].batched || (spec.rank() > 0 && spec.dim(0) == inputs[first].spec.dim(0))) continue;
    return InvalidArgument("input ", Quote(defs[i].name), " is ", spec,
                           "; expected the batch axis first",
                           i == first ? ""
                                      : StrCat(", as long as in input ", Quote(defs[first].name),
                                               ", which is ", inputs[first].spec),
                           ". An input without that axis must be marked as not batched");
  }
  return inputs[first].spec.dim(0);
}

// Returns false if it cannot be told whether another call's input is the same.
bool AddUnbatchedInput(const Binding& input, CacheKey& key) {
  key.Add(input.tensor != nullptr);
  if (input.tensor) {
    key.Add(input.tensor->id());
    return true;
  }
  if (!input.bytes || input.spec.bytes() > kMostComparedBytes) return false;
  key.Add(input.spec);
  for (const BytePiece piece : input.bytes->pieces) {
    key.bytes.append(reinterpret_cast<const char*>(piece.data()), piece.size());
  }
  return true;
}

}  // namespace

Status LinkBatchAxis(const ProgramRequest& request, std::span<const OpDef* const> ops,
                     Program& program) {
  if (!request.batch_axis) return {};
  if (*request.batch_axis != 0) {
    return InvalidArgument("batch_axis is ", *request.batch_axis,
                           "; expected 0, since only the first axis can be a batch's");
  }
  program.info.batch_axis = request.batch_axis;
  KS_RETURN_IF_ERROR(MarkBatchedInputs(request, program));
  const std::vector<Step>& steps = request.steps;
  for (size_t i = 0; i < steps.size(); ++i) {
    KS_RETURN_IF_ERROR(
        InStep(i, steps.size(), LinkBatchedStep(steps[i], *ops[i], program), steps[i].label));
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (program.batched_inputs[program.outputs[i].step] != 0) continue;
    return InvalidArgument("output ", Quote(program.info.outputs[i]),
                           " has no batch axis, since it depends on no input that has one");
  }
  if (!program.outputs.empty()) return {};
  return InvalidArgument("a program with a batch axis needs an output");
}

Status CheckBatchAxis(const Program& program, std::span<const Binding> inputs, ProgramPlan& plan) {
  if (!program.info.batch_axis) return {};
  KS_ASSIGN_OR_RETURN(plan.batch_rows, CountBatchRows(program, inputs));
  for (size_t i = 0; plan.batch_rows > 0 && i < plan.steps.size(); ++i) {
    if (program.batched_inputs[i] == 0) continue;
    KS_RETURN_IF_ERROR(plan.InStep(
        i,
        CheckKeepsRowsApart(*plan.steps[i].problem, program.batched_inputs[i], plan.batch_rows)));
  }
  return {};
}

std::optional<MergeTerms> MergeTermsOf(const Limits& limits, const Caller& caller,
                                       const PlannedCall& call) {
  const ProgramPlan& plan = *call.plan;
  if (plan.batch_rows == 0 || plan.profile || plan.autotunes) return std::nullopt;
  CacheKey key;
  key.Add(call.program->id);
  // So that an urgent call never waits for the rows of others, nor do they ride with it.
  key.Add(caller.priority);
  int64_t bytes = 0;
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    const Binding& input = call.bindings.inputs[i];
    if (!call.program->info.inputs[i].batched) {
      if (!AddUnbatchedInput(input, key)) return std::nullopt;
      continue;
    }
    key.Add(input.spec.dtype);
    key.Add(input.spec.rank());
    for (int axis = 1; axis < input.spec.rank(); ++axis) key.Add(input.spec.dim(axis));
    bytes += input.spec.bytes();
  }
  for (const PlanOutput& output : plan.outputs) {
    key.Add(output.step);
    key.Add(output.index);
    bytes += plan.values[output.value].bytes;
  }
  const auto part = [](double amount, double limit) { return amount / limit; };
  const double share = std::max({part(1, limits.batch_calls),
                                 part(static_cast<double>(plan.batch_rows), limits.batch_rows),
                                 part(static_cast<double>(bytes), limits.batch_bytes),
                                 part(plan.estimated_seconds, limits.batch_seconds)});
  // One that fills most of a batch has little to gain, and should overlap with its neighbours.
  if (share > 0.5) return std::nullopt;
  return MergeTerms{std::move(key.bytes), share};
}

}  // namespace kernelserve::engine
