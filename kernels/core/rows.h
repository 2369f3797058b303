// Which operators keep the rows of a batch apart. The server relies on this to run several callers'
// inputs as one call, so tests/kernels/rows_test.cc holds every rule against the reference.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/core/op.h"

namespace kernelserve {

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
