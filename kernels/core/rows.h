// Which operators keep the rows of a batch apart. The server relies on this to run several callers'
// inputs as one call, so tests/kernels/rows_test.cc holds every rule against the reference.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/core/op.h"

namespace kernelserve {

// How an operator reads an input. Here a row is an index along the first axis.
enum class RowUse : uint8_t {
  kWhole,      // Any row of the outputs may depend on all of it.
  kRows,       // It has a row for each row of the outputs.
  kRowsOrOne,  // The same, or one row that stands for all.
};

// The claim that each row of every output depends only on the same row of `inputs`, and on the
// whole of the other inputs: not on other rows, on their number, or on where the row stands.
struct RowRule {
  std::vector<std::string> inputs;
  // Set when the claim holds only for some problems, which `needs` describes. It must also answer
  // for a problem that has nothing but its attributes and the rank of its first input.
  std::function<bool(const Problem&)> holds = nullptr;
  std::string needs = {};
  // For one of `inputs` that is present. Without it, each is kRows.
  std::function<RowUse(const Problem&, int input)> use = nullptr;
};

// Beside RegisterOp. An operator without a rule is taken to mix its rows.
bool RegisterRowRule(std::string_view op, RowRule rule) noexcept;
// Null for such an operator.
const RowRule* FindRowRule(const OpDef& op);

// For an operator that works along the last `axes` axes of its first input.
RowRule RowsBeforeLastAxes(int axes, std::vector<std::string> inputs);
// A RowRule::use for an input that broadcasts to the first output.
RowUse BroadcastUse(const Problem& problem, int input);

// It is kWhole for an operator without a rule, and for a problem that its rule does not hold for.
RowUse RowUseOf(const Problem& problem, int input);

// In these two, bit i of `batched` is set if input i has the rows of a batch. Errors are
// INVALID_ARGUMENT and start with the operator's name.
//
// This one needs no shapes, and fails if the rows would be mixed whatever they are.
Status CheckMayKeepRowsApart(const OpDef& op, const Attrs& attrs, uint32_t batched);
// Succeeds if cutting those inputs into `rows` equal parts cuts every output in the same way.
Status CheckKeepsRowsApart(const Problem& problem, uint32_t batched, int64_t rows);

}  // namespace kernelserve
