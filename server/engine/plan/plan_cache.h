// The plans of stored programs, one for each set of input shapes that a program has lately met.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <string_view>

#include "server/engine/common/limits.h"

namespace kernelserve::engine {

struct ProgramPlan;

struct PlanUsage {
  int plans = 0;
  int64_t made = 0;  // Ever.
};

// It forgets the least recently used, and their graphs with them. Safe to call from any thread.
class PlanCache {
 public:
  explicit PlanCache(const Limits& limits) : limits_(limits) {}

  // Null on a miss. A key names its program too.
  std::shared_ptr<const ProgramPlan> Find(std::string_view key);
  // Replaces a plan of the same key.
  void Insert(uint64_t program, std::string key, int64_t host_bytes,
              std::shared_ptr<const ProgramPlan> plan);
  void Forget(uint64_t program);

  PlanUsage usage() const;

 private:
  struct Entry {
    uint64_t program = 0;
    std::string key;
    int64_t host_bytes = 0;
    std::shared_ptr<const ProgramPlan> plan;
  };
  using Entries = std::list<Entry>;

  // To `dropped`, so that the plan can die outside the lock.
  void Drop(Entries::iterator entry, Entries& dropped) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Limits limits_;
  mutable absl::Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Least recently used first.
  absl::flat_hash_map<std::string_view, Entries::iterator> by_key_ ABSL_GUARDED_BY(mutex_);
  int64_t host_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t made_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kernelserve::engine
