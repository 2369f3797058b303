// From a request to a plan and its bindings. Steps that run once are planned afresh; a call of a
// stored program finds its plan, and then costs no more than its own inputs and outputs do.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "server/engine/plan/plan.h"
#include "server/engine/plan/program.h"

namespace kernelserve::engine {

struct PlannedCall {
  std::shared_ptr<const Program> program;  // Null for steps that run once.
  std::shared_ptr<const ProgramPlan> plan;
  Bindings bindings;
  bool list_steps = false;
  int64_t host_bytes = 0;  // What it holds while it waits, its reply aside.

  Accesses accesses() const;
};

// With `loop`, the request must call a stored program.
Result<PlannedCall> PlanCall(const Context& context, const Caller& caller, RunRequest& request,
                             const LoopOptions* loop = nullptr);

// A call like `one`, but with `rows` along its program's batch axis. Its batched inputs and its
// outputs lie in scratch and are bound to nothing, so its job must copy them.
Result<PlannedCall> PlanMerged(const Context& context, const PlannedCall& one, int64_t rows);

// What the program changes in place must be resident, and bound only once.
Status CheckChanges(const Program& program, std::span<const Binding> inputs);

// Engine describes it.
Result<std::vector<TensorSpec>> InferOutputs(const Context& context, const Program& program,
                                             const NamedSpecs& inputs);

// The host memory that a waiting request holds, its reply aside.
int64_t HostBytesOf(const RunRequest& request);

}  // namespace kernelserve::engine
