// space="full": timing a problem's candidate kernels, and remembering which one won.
#pragma once

#include <cstddef>
#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kernels/core/registry.h"
#include "server/engine/lane.h"

namespace kernelserve::engine {

// As a request would name it: "gemm.sm90:CONFIG".
std::string NameOf(const PlannedKernel& planned);

// `usual`, and then every other kernel and configuration that could beat it. With
// `same_kernel`, only its own configurations.
std::vector<PlannedKernel> FindCandidates(const Registry& registry, const Problem& problem,
                                          const DeviceInfo& device, PlannedKernel usual,
                                          bool same_kernel, int64_t workspace_limit);

// The estimated time that FindFastest takes.
double TuningSeconds(std::span<const PlannedKernel> candidates, const DeviceInfo& device);

// Runs each candidate on the request's own data, and returns the winner's index. `args` has room
// for any candidate's workspace and packed weights. `eviction` is device memory, and may be empty.
Result<size_t> FindFastest(Lane& lane, std::span<const PlannedKernel> candidates,
                           const LaunchArgs& args, std::span<std::byte> eviction);

// Winners by problem. It forgets the least recently used. Safe to call from any thread.
class TuningCache {
 public:
  explicit TuningCache(size_t capacity) : capacity_(capacity) {}

  std::optional<std::string> Find(const std::string& problem);
  void Insert(const std::string& problem, std::string winner);

 private:
  using Entries = std::list<std::pair<std::string, std::string>>;

  const size_t capacity_;
  std::mutex mutex_;
  Entries entries_;  // Least recently used first.
  std::unordered_map<std::string_view, Entries::iterator> by_problem_;
};

}  // namespace kernelserve::engine
