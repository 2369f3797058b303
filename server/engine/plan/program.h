// Steps that are stored once, and called with inputs of any shapes that they accept.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <string>
#include <vector>

#include "server/engine/common/context.h"
#include "server/engine/plan/request.h"
#include "server/engine/schedule/job.h"
#include "server/engine/store/stored_program.h"

namespace kernelserve::engine {

// It never changes once it is in the store.
struct Program final : StoredProgram {
  struct Output {
    int step = 0;
    int index = 0;     // In the operator's schema.
    std::string name;  // There.
  };

  explicit Program(const Context& context);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() override;

  const uint64_t id;
  PlanCache& plans;
  Reservation host;
  // Each input is a ProgramInput, a StepOutputInput, or a ResidentInput that is a key of `tensors`.
  std::vector<Step> steps;
  absl::flat_hash_map<std::string, std::shared_ptr<Tensor>> tensors;  // With the constants.
  // In the order of `info`.
  absl::flat_hash_map<std::string, int> input_indices;
  absl::flat_hash_map<std::string, int> output_indices;
  std::vector<Output> outputs;
  // With a batch axis, for each step: bit i is set if its operator's input i has that axis.
  std::vector<uint32_t> batched_inputs;
};

// NOT_FOUND with the reason PROGRAM_LOST, if the session has none of that name.
Result<std::shared_ptr<const Program>> FindProgram(const Context& context, Session& session,
                                                   std::string_view name);

// For steps that have no constants. The program belongs to no session.
Result<std::shared_ptr<const Program>> BuildProgram(const Context& context, const Caller& caller,
                                                    ProgramRequest request);

// Checks the names in a program. The job uploads its constants and adds it to the session.
Result<std::unique_ptr<Job>> MakeCreateProgramJob(const Context& context, Caller caller,
                                                  ProgramRequest request,
                                                  Callback<ProgramInfo> done);

}  // namespace kernelserve::engine
