// The engine's tensors, programs and errors, as Python holds them.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "embedded/backend.h"

namespace kernelserve::embedded {

namespace nb = nanobind;

// Becomes the package's own exception for the status.
struct StatusError : std::exception {
  explicit StatusError(Status error) : status(std::move(error)) {}
  Status status;
};

inline void Require(const Status& status) {
  if (!status.ok()) throw StatusError(status);
}

template <typename T>
T Require(Result<T> result) {
  Require(result.status());
  return *std::move(result);
}

// Before 3.14, an interpreter that is exiting unwinds a daemon thread that asks for the GIL, which
// from nanobind's guard aborts the process. This one parks the thread, as later Pythons do.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

// Lets other Python threads run meanwhile.
template <typename Work>
auto WithoutGil(const Work& work) {
  const ReleasedGil released;
  return work();
}

// It leaves its session when Python drops it.
struct Resident {
  Resident(std::shared_ptr<Backend> owner, const engine::TensorInfo& info)
      : backend(std::move(owner)),
        handle(info.handle),
        tensor(Require(backend->context().store.FindSealed(backend->session(), handle))) {}
  Resident(const Resident&) = delete;
  Resident& operator=(const Resident&) = delete;
  ~Resident() { Release(); }

  void Release() {
    // The store still holds the tensor, so this is not its last reference.
    if (std::exchange(tensor, nullptr) && !backend->is_inherited()) {
      std::ignore = backend->context().store.Release(backend->session(), std::span(&handle, 1));
    }
  }

  const std::shared_ptr<Backend> backend;
  const std::string handle;
  std::shared_ptr<engine::Tensor> tensor;  // Null once it is released.
};

// How each step ran. Python reads a step only when it is asked about it.
struct Listing {
  std::vector<engine::StepResult> steps;
  int64_t scratch_bytes = 0;
  std::optional<int64_t> batch_rows = std::nullopt;  // Of a launched call with a batch axis.
};

// A plan for the caller's own memory, with the Python objects that each call would make again.
struct CachedPlan {
  std::shared_ptr<const engine::ProgramPlan> plan;
  bool runs_without_host = false;
  std::vector<int> copied_inputs;  // The views that its kernels cannot read where they lie.
  std::vector<nb::object> output_shapes;
  nb::object listing;
};

// A stored program or a model, or else one call's steps, all of whose inputs are left open.
struct Steps {
  Steps(std::shared_ptr<Backend> owner, std::string stored_as,
        std::shared_ptr<const engine::Program> built)
      : backend(std::move(owner)), handle(std::move(stored_as)), unstored(std::move(built)) {
    const std::shared_ptr<const engine::Program> found = program();
    for (const engine::ProgramInfo::Input& input : found->info.inputs) {
      input_names.push_back(nb::str(input.name.data(), input.name.size()));
    }
  }
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;
  ~Steps() {
    if (unstored || backend->is_inherited()) return;
    std::ignore =
        backend->context().store.ReleasePrograms(backend->session(), std::span(&handle, 1));
  }

  // A stored one fails once any of its tensors is released.
  std::shared_ptr<const engine::Program> program() const {
    if (unstored) return unstored;
    return Require(engine::FindProgram(backend->context(), backend->session(), handle));
  }

  const std::shared_ptr<Backend> backend;
  const std::string handle;
  const std::shared_ptr<const engine::Program> unstored;
  std::vector<nb::object> input_names;  // In the program's order.
  std::unordered_map<std::string, std::shared_ptr<const CachedPlan>> plans;
};

// Each adds its part of the module.
void BindLaunches(nb::module_& module);
void BindRequests(nb::module_& module);

inline nb::object ToTuple(const Shape& shape) {
  nb::list sizes;
  for (const int64_t size : shape) sizes.append(size);
  return nb::tuple(sizes);
}

}  // namespace kernelserve::embedded
