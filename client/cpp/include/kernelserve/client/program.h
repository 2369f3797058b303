// Steps that are stored on the server once, and then called any number of times.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernelserve/client/info.h"
#include "kernelserve/client/run.h"
#include "kernelserve/status.h"

namespace kernelserve::client {

namespace internal {
class ProgramState;
}  // namespace internal

struct ProgramOutput {
  std::string name;
  FromStep from;
};

struct ProgramDefinition {
  std::vector<Step> steps;
  std::vector<ProgramOutput> outputs = {};
  // With it, calls that wait for the program may run as one. It must be 0.
  std::optional<int64_t> batch_axis = std::nullopt;
  std::vector<std::string> unbatched_inputs = {};  // The ProgramInputs that lack that axis.
};

// Copies refer to the same program, and the last one to be destroyed releases it. It keeps its
// steps' tensors alive, and is stored again on any server that lacks it. Thread-safe, and safe to
// keep after its Client is gone.
class Program {
 public:
  // For the library. Programs come from Client::CreateProgram and GetModel.
  explicit Program(std::shared_ptr<internal::ProgramState> state);

  // Its handle is the one that the first server gave it, or a model's name.
  const ProgramInfo& info() const;

  // Frees it now, for every copy, and lets go of its tensors. Calls that the server has already
  // admitted still finish. A model cannot be released.
  Status Release() const;

 private:
  friend class internal::ProgramState;

  std::shared_ptr<internal::ProgramState> state_;
};

// The last three fields are as in Step, by the program's names for its outputs.
struct ProgramCall {
  Program program;
  ByName<Input> inputs = {};
  // Fills RunResult::steps with the kernels, and leaves the way in which the call runs as it is.
  bool list_steps = false;
  std::vector<std::string> outputs = {};  // Every output when this and `into` are empty.
  bool keep = false;
  ByName<RegionRange> into = {};
};

// Repeats a call on the server.
struct Loop {
  uint64_t rounds = 1;  // The most to run.
  // From an input's name to an output's. After the first round the input is what that output was in
  // the round before.
  ByName<std::string> carry = {};
  // A bool output. The round in which all of it is true is the last.
  std::string stop = {};
};

}  // namespace kernelserve::client
