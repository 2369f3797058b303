#include "server/engine/plan/step_cache.h"

#include <variant>

#include "server/engine/plan/cache_key.h"

namespace kernelserve::engine {
namespace {

// So that long attributes cannot fill memory.
constexpr size_t kLongestKey = 2048;

std::string KeyOfStep(const Step& step, std::span<const TensorSpec* const> specs,
                      std::span<const std::string> wanted_outputs) {
  CacheKey key;
  key.Add(step.op);
  key.Add(step.kernel);
  key.Add(specs.size());
  for (size_t i = 0; i < specs.size(); ++i) {
    key.Add(step.inputs[i].first);
    key.Add(*specs[i]);
  }
  key.Add(step.attrs.size());
  for (const auto& [name, value] : step.attrs) {
    key.Add(name);
    key.Add(value.index());
    std::visit([&](const auto& held) { key.Add(held); }, value);
  }
  for (const std::string& name : wanted_outputs) key.Add(name);
  return std::move(key.bytes);
}

}  // namespace

Result<std::shared_ptr<const PlannedKernel>> CachedStep::Select(const Registry& registry,
                                                                const DeviceInfo& device,
                                                                int64_t workspace_limit) const {
  {
    const absl::MutexLock lock(&mutex_);
    if (!unlimited_) {
      Result<PlannedKernel> planned = registry.Select(problem_, device, wanted_kernel_);
      if (planned.ok()) unlimited_ = std::make_shared<const PlannedKernel>(*std::move(planned));
    }
    if (unlimited_ && unlimited_->plan.workspace_bytes <= workspace_limit) return unlimited_;
  }
  KS_ASSIGN_OR_RETURN(PlannedKernel planned,
                      registry.Select(problem_, device, wanted_kernel_, workspace_limit));
  return std::make_shared<const PlannedKernel>(std::move(planned));
}

Result<std::shared_ptr<const CachedStep>> StepCache::Check(
    const OpDef& op, const Step& step, std::span<const TensorSpec* const> specs,
    std::span<const std::string> wanted_outputs) {
  std::string key = KeyOfStep(step, specs, wanted_outputs);
  {
    const absl::MutexLock lock(&mutex_);
    if (const auto found = steps_.find(key); found != steps_.end()) return found->second;
  }
  NamedSpecs named;
  for (size_t i = 0; i < specs.size(); ++i) named[step.inputs[i].first] = *specs[i];
  KS_ASSIGN_OR_RETURN(Problem problem, MakeProblem(op, named, step.attrs, wanted_outputs));
  auto known = std::make_shared<const CachedStep>(std::move(problem), step.kernel);
  if (key.size() > kLongestKey) return known;
  const absl::MutexLock lock(&mutex_);
  // Steps that are still in use soon return, and clearing spares each hit the upkeep of an LRU
  // list.
  if (steps_.size() >= capacity_) steps_.clear();
  steps_.emplace(std::move(key), known);
  return known;
}

}  // namespace kernelserve::engine
