// Captured graphs that no job is using. A graph's launches hold addresses, so it keeps its memory.
#pragma once

#include <absl/synchronization/mutex.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/core/device.h"
#include "server/engine/common/limits.h"
#include "server/engine/memory/memory_pool.h"

namespace kernelserve::engine {

class GraphSet;

// Those of a call's own tensors that kernels use where they lie.
using BoundAddresses = std::vector<const std::byte*>;

// One job has it at a time.
struct CapturedGraph {
  BoundAddresses addresses;
  Buffer scratch;
  std::vector<std::shared_ptr<Buffer>> packed;
  uint64_t packed_versions = 0;  // The sum of their sources' versions, which any change raises.
  Reservation quota;             // For the scratch.
  std::unique_ptr<Graph> graph;
};

struct GraphUsage {
  int graphs = 0;
  int64_t bytes = 0;
  int64_t captures = 0;
  int64_t failed_captures = 0;
};

// It drops the least recently used. Safe to call from any thread.
class GraphCache {
 public:
  explicit GraphCache(const Limits& limits);

  // Of all graphs' scratch together.
  int64_t limit_bytes() const { return limit_bytes_; }

  // Drops one, or one that counts against `quota`. False when there is none.
  bool EvictOne(const Budget* quota = nullptr);
  // Drops those that have not been used since `cutoff`.
  void Trim(Clock::time_point cutoff);

  GraphUsage usage() const;

 private:
  friend class GraphSet;

  struct Entry {
    const GraphSet* owner = nullptr;
    CapturedGraph graph;
    int64_t steps = 0;
    Clock::time_point last_use;
  };
  using Entries = std::list<Entry>;

  // To `dropped`, so that the graph can die outside the lock.
  void Drop(Entries::iterator entry, Entries& dropped) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int limit_graphs_;
  const int64_t limit_bytes_;
  const int64_t limit_steps_;
  std::atomic<int64_t> captures_ = 0;
  std::atomic<int64_t> failed_captures_ = 0;
  std::atomic<bool> device_has_graphs_ = true;
  mutable absl::Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Least recently used first.
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t steps_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The graphs of one plan, which go when it does. Safe to call from any thread.
class GraphSet {
 public:
  GraphSet(GraphCache& cache, int64_t steps) : cache_(cache), steps_(steps) {}
  GraphSet(const GraphSet&) = delete;
  GraphSet& operator=(const GraphSet&) = delete;
  ~GraphSet();

  std::optional<CapturedGraph> Take(const BoundAddresses& addresses);
  void Put(CapturedGraph graph);

  // Notes a call, and says whether a recent one had the same addresses. A capture costs more than
  // plain launches, so it pays only for a call that comes again.
  bool IsRepeat(const BoundAddresses& addresses);
  // False on a device without graphs, and after several captures have failed.
  bool may_capture() const;
  // As Stream::Capture, but null after a failure too.
  std::unique_ptr<Graph> Capture(Stream& stream, const std::function<Status()>& enqueue);

 private:
  GraphCache& cache_;
  const int64_t steps_;                              // Of each graph.
  std::array<std::atomic<size_t>, 16> recent_ = {};  // Hashes of addresses.
  std::atomic<size_t> next_recent_ = 0;
  std::atomic<int> failures_ = 0;
};

}  // namespace kernelserve::engine
