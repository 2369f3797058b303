// Remembers checked problems and their plans, since clients repeat their shapes and making those
// costs more than launching a small kernel.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "kernels/core/registry.h"
#include "server/engine/plan/request.h"

namespace kernelserve::engine {

// A valid call of an operator, with the kernel that it names. Safe to use from any thread.
class CachedStep {
 public:
  CachedStep(Problem problem, std::string wanted_kernel)
      : problem_(std::move(problem)), wanted_kernel_(std::move(wanted_kernel)) {}

  const Problem& problem() const { return problem_; }
  const std::string& wanted_kernel() const { return wanted_kernel_; }

  // As Registry::Select. Every call must have the same registry and device.
  Result<std::shared_ptr<const PlannedKernel>> Select(const Registry& registry,
                                                      const DeviceInfo& device,
                                                      int64_t workspace_limit) const;

 private:
  const Problem problem_;
  const std::string wanted_kernel_;
  mutable absl::Mutex mutex_;
  // The choice where memory is ample.
  mutable std::shared_ptr<const PlannedKernel> unlimited_ ABSL_GUARDED_BY(mutex_);
};

// Safe to call from any thread.
class StepCache {
 public:
  explicit StepCache(size_t capacity) : capacity_(capacity) {}

  // As MakeProblem. `specs` are those of the step's inputs, in its order.
  Result<std::shared_ptr<const CachedStep>> Check(const OpDef& op, const Step& step,
                                                  std::span<const TensorSpec* const> specs,
                                                  std::span<const std::string> wanted_outputs);

 private:
  const size_t capacity_;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<const CachedStep>> steps_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelserve::engine
