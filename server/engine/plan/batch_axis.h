// The proof that a program keeps the rows of its batch axis apart, and which calls may then merge.
#pragma once

#include <optional>
#include <span>

#include "server/engine/plan/call.h"
#include "server/engine/schedule/job.h"

namespace kernelserve::engine {

// As much of the proof as needs no shapes, for a program that is being stored. It marks the inputs
// that have the axis. `ops` are the steps' operators.
Status LinkBatchAxis(const ProgramRequest& request, std::span<const OpDef* const> ops,
                     Program& program);

// The rest, for a plan whose steps are checked. It sets ProgramPlan::batch_rows.
Status CheckBatchAxis(const Program& program, std::span<const Binding> inputs, ProgramPlan& plan);

// Nothing for a call that must run alone.
std::optional<MergeTerms> MergeTermsOf(const Limits& limits, const Caller& caller,
                                       const PlannedCall& call);

}  // namespace kernelserve::engine
