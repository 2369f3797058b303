// Autotuning, which space="full" asks for: it times a problem's candidate kernels, and remembers
// the fastest.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <cstddef>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/core/registry.h"
#include "server/engine/schedule/stream_worker.h"

namespace kernelserve::engine {

// As a request would name it: "gemm.sm90:CONFIG".
std::string NameOf(const PlannedKernel& planned);

// `usual`, and then every other kernel and configuration that could beat it. With
// `same_kernel`, only its own configurations.
std::vector<PlannedKernel> FindCandidates(const Registry& registry, const Problem& problem,
                                          const DeviceInfo& device, PlannedKernel usual,
                                          bool same_kernel, int64_t workspace_limit);

// The estimated time that FindFastest takes.
double AutotuneSeconds(std::span<const PlannedKernel> candidates, const DeviceInfo& device);

// Runs each candidate on the request's own data, and returns the winner's index. `args` has room
// for any candidate's workspace and packed weights. `eviction` is device memory, and may be empty.
Result<size_t> FindFastest(StreamWorker& worker, std::span<const PlannedKernel> candidates,
                           const LaunchArgs& args, std::span<std::byte> eviction);

// Winners by problem. It forgets the least recently used. Safe to call from any thread.
class AutotuneCache {
 public:
  explicit AutotuneCache(size_t capacity) : capacity_(capacity) {}

  std::optional<std::string> Find(const std::string& problem);
  void Insert(const std::string& problem, std::string winner);

 private:
  using Entries = std::list<std::pair<std::string, std::string>>;

  const size_t capacity_;
  absl::Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Least recently used first.
  absl::flat_hash_map<std::string_view, Entries::iterator> by_problem_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelserve::engine
