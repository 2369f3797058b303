// A program, as far as the store needs to know it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernelserve/tensor.h"
#include "server/engine/schedule/access_order.h"

namespace kernelserve::engine {

class Tensor;

struct ProgramInfo {
  struct Input {
    std::string name;
    bool in_place = false;  // A step changes it, so each call must bind it to a resident tensor.
    std::optional<TensorSpec> declared = std::nullopt;  // From ProgramRequest::declared.
    bool batched = false;                               // It has the program's batch axis.
  };

  std::string handle;         // Or a model's name.
  std::vector<Input> inputs;  // In the order of their first use.
  std::vector<std::string> outputs;
  int64_t steps = 0;
  std::optional<int64_t> batch_axis = std::nullopt;
};

// Shared by its session and by the jobs that run it.
struct StoredProgram {
  virtual ~StoredProgram() = default;

  ProgramInfo info;  // Without the handle.
  // The tensors that its steps name by handle. Releasing one of them ends the program.
  std::vector<std::shared_ptr<Tensor>> named;
  std::shared_ptr<AccessSet> accesses = std::make_shared<AccessSet>();  // To those.
  bool is_model = false;  // It belongs to the server, and counts against no quota.
};

}  // namespace kernelserve::engine
