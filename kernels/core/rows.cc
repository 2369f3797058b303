#include "kernels/core/rows.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/core/attr_coercion.h"

namespace kernelserve {
namespace {

bool Lists(const RowRule& rule, const InputDef& input) {
  return std::ranges::find(rule.inputs, input.name) != rule.inputs.end();
}

bool HasBit(uint32_t bits, int index) { return (bits >> index & 1U) != 0; }

Status NoRule(const OpDef& op) {
  return InvalidArgument(op.name, ": it is not known to keep the rows of a batch apart");
}

Status DoesNotHold(const OpDef& op, const RowRule& rule) {
  return InvalidArgument(op.name, ": it mixes the rows of a batch, unless it has ", rule.needs);
}

Status UsedWhole(const OpDef& op, int input) {
  return InvalidArgument(op.name, ": it mixes the rows of input '", op.inputs[input].name,
                         "', which has the batch axis");
}

Status CheckInputRows(const Problem& problem, uint32_t batched) {
  const OpDef& op = *problem.op;
  const int first = std::countr_zero(batched);
  for (int i = 0; i < std::ssize(op.inputs); ++i) {
    if (!problem.has_input(i)) continue;
    const TensorSpec& spec = problem.input(i);
    const RowUse use = RowUseOf(problem, i);
    if (HasBit(batched, i)) {
      if (use == RowUse::kWhole) return UsedWhole(op, i);
      if (spec.dim(0) == problem.input(first).dim(0)) continue;
      return InvalidArgument(op.name, ": inputs '", op.inputs[first].name, "' and '",
                             op.inputs[i].name, "' have the batch axis, but they are ",
                             problem.input(first), " and ", spec);
    }
    if (use == RowUse::kWhole || (use == RowUse::kRowsOrOne && spec.dim(0) == 1)) continue;
    return InvalidArgument(op.name, ": input '", op.inputs[i].name, "' is ", spec,
                           " and is read by rows, so it needs the batch axis too");
  }
  return {};
}

}  // namespace

RowRule RowsBeforeLastAxes(int axes, std::vector<std::string> inputs) {
  std::string needs = StrCat("an input '", inputs.front(), "' of rank ", axes + 1, " or more");
  return {std::move(inputs),
          [axes](const Problem& problem) { return problem.input(0).rank() > axes; },
          std::move(needs)};
}

RowUse BroadcastUse(const Problem& problem, int input) {
  return problem.input(input).rank() == problem.output(0).rank() ? RowUse::kRowsOrOne
                                                                 : RowUse::kWhole;
}

RowUse RowUseOf(const Problem& problem, int input) {
  const std::optional<RowRule>& rule = problem.op->rows;
  if (!rule || !Lists(*rule, problem.op->inputs[input]) || problem.input(input).rank() == 0 ||
      (rule->holds && !rule->holds(problem))) {
    return RowUse::kWhole;
  }
  return rule->use ? rule->use(problem, input) : RowUse::kRows;
}

Status CheckMayKeepRowsApart(const OpDef& op, const Attrs& attrs, uint32_t batched) {
  const std::optional<RowRule>& rule = op.rows;
  if (!rule) return NoRule(op);
  for (int i = 0; i < std::ssize(op.inputs); ++i) {
    if (HasBit(batched, i) && !Lists(*rule, op.inputs[i])) return UsedWhole(op, i);
  }
  if (!rule->holds) return {};
  Problem sketch = {.op = &op};
  KS_RETURN_IF_ERROR(BindAttrs(attrs, sketch).WithContext(op.name));
  sketch.inputs.resize(op.inputs.size());
  for (int rank = 1; rank <= kMaxRank; ++rank) {
    sketch.inputs[0] = {DType::kF32, Shape(rank, 1)};
    if (rule->holds(sketch)) return {};
  }
  return DoesNotHold(op, *rule);
}

Status CheckKeepsRowsApart(const Problem& problem, uint32_t batched, int64_t rows) {
  const OpDef& op = *problem.op;
  const std::optional<RowRule>& rule = op.rows;
  if (!rule) return NoRule(op);
  if (rule->holds && !rule->holds(problem)) return DoesNotHold(op, *rule);
  KS_RETURN_IF_ERROR(CheckInputRows(problem, batched));
  for (int i = 0; i < std::ssize(op.outputs); ++i) {
    if (!problem.has_output(i)) continue;
    const TensorSpec& spec = problem.output(i);
    if (spec.rank() > 0 && spec.dim(0) % rows == 0) continue;
    return InvalidArgument(op.name, ": output '", op.outputs[i].name, "' is ", spec,
                           ", which does not divide between the batch's ", rows, " rows");
  }
  return {};
}

}  // namespace kernelserve
