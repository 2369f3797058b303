#include "server/engine/plan/plan_cache.h"

#include <algorithm>
#include <utility>

namespace kernelserve::engine {

std::shared_ptr<const ProgramPlan> PlanCache::Find(std::string_view key) {
  const absl::MutexLock lock(&mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  entries_.splice(entries_.end(), entries_, found->second);
  return found->second->plan;
}

void PlanCache::Insert(uint64_t program, std::string key, int64_t host_bytes,
                       std::shared_ptr<const ProgramPlan> plan) {
  Entries dropped;
  const absl::MutexLock lock(&mutex_);
  if (const auto known = by_key_.find(key); known != by_key_.end()) Drop(known->second, dropped);
  // A program's own plans go first, so that its many shapes cannot push out those of the others.
  if (std::ranges::count(entries_, program, &Entry::program) >= limits_.program_plans) {
    Drop(std::ranges::find(entries_, program, &Entry::program), dropped);
  }
  ++made_;
  host_bytes_ += host_bytes;
  while (!entries_.empty() && (std::ssize(entries_) >= limits_.cached_plans ||
                               host_bytes_ > limits_.cached_plan_bytes)) {
    Drop(entries_.begin(), dropped);
  }
  const auto entry =
      entries_.insert(entries_.end(), {program, std::move(key), host_bytes, std::move(plan)});
  by_key_.emplace(entry->key, entry);
}

void PlanCache::Forget(uint64_t program) {
  Entries dropped;
  const absl::MutexLock lock(&mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    if (const auto entry = next++; entry->program == program) Drop(entry, dropped);
  }
}

PlanUsage PlanCache::usage() const {
  const absl::MutexLock lock(&mutex_);
  return {static_cast<int>(entries_.size()), made_};
}

void PlanCache::Drop(Entries::iterator entry, Entries& dropped) {
  host_bytes_ -= entry->host_bytes;
  by_key_.erase(entry->key);
  dropped.splice(dropped.end(), entries_, entry);
}

}  // namespace kernelserve::engine
