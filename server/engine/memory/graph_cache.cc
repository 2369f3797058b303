#include "server/engine/memory/graph_cache.h"

#include <absl/hash/hash.h>

#include <algorithm>
#include <utility>

#include "server/engine/common/catch_exceptions.h"

namespace kernelserve::engine {

GraphCache::GraphCache(const Limits& limits)
    : limit_graphs_(limits.cached_graphs),
      limit_bytes_(limits.device_bytes / 8),
      limit_steps_(limits.cached_graph_steps) {}

bool GraphCache::EvictOne(const Budget* quota) {
  Entries dropped;
  const absl::MutexLock lock(&mutex_);
  const auto oldest = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return quota == nullptr || quota->Granted(entry.graph.quota);
  });
  if (oldest != entries_.end()) Drop(oldest, dropped);
  return !dropped.empty();
}

void GraphCache::Trim(Clock::time_point cutoff) {
  Entries dropped;
  const absl::MutexLock lock(&mutex_);
  while (!entries_.empty() && entries_.front().last_use < cutoff) Drop(entries_.begin(), dropped);
}

GraphUsage GraphCache::usage() const {
  const absl::MutexLock lock(&mutex_);
  return {static_cast<int>(entries_.size()), bytes_, captures_, failed_captures_};
}

void GraphCache::Drop(Entries::iterator entry, Entries& dropped) {
  bytes_ -= entry->graph.scratch.bytes();
  steps_ -= entry->steps;
  dropped.splice(dropped.end(), entries_, entry);
}

GraphSet::~GraphSet() {
  GraphCache::Entries dropped;
  const absl::MutexLock lock(&cache_.mutex_);
  for (auto next = cache_.entries_.begin(); next != cache_.entries_.end();) {
    if (const auto entry = next++; entry->owner == this) cache_.Drop(entry, dropped);
  }
}

// The latest comes first, so that spare ones grow old.
std::optional<CapturedGraph> GraphSet::Take(const BoundAddresses& addresses) {
  const absl::MutexLock lock(&cache_.mutex_);
  for (auto entry = cache_.entries_.end(); entry != cache_.entries_.begin();) {
    if ((--entry)->owner != this || entry->graph.addresses != addresses) continue;
    GraphCache::Entries taken;
    cache_.Drop(entry, taken);
    return std::move(taken.front().graph);
  }
  return std::nullopt;
}

void GraphSet::Put(CapturedGraph graph) {
  GraphCache::Entries dropped;
  const absl::MutexLock lock(&cache_.mutex_);
  const int64_t bytes = graph.scratch.bytes();
  cache_.entries_.push_back({this, std::move(graph), steps_, Clock::now()});
  cache_.bytes_ += bytes;
  cache_.steps_ += steps_;
  while (std::ssize(cache_.entries_) > cache_.limit_graphs_ ||
         cache_.bytes_ > cache_.limit_bytes_ || cache_.steps_ > cache_.limit_steps_) {
    cache_.Drop(cache_.entries_.begin(), dropped);
  }
}

bool GraphSet::IsRepeat(const BoundAddresses& addresses) {
  const size_t hash = absl::Hash<BoundAddresses>()(addresses) | 1U;
  if (std::ranges::any_of(recent_, [&](const auto& recent) { return recent == hash; })) return true;
  recent_[next_recent_++ % recent_.size()] = hash;
  return false;
}

// One failure may be another thread's doing, such as a wait for the whole device.
bool GraphSet::may_capture() const {
  constexpr int kMostFailures = 3;
  return cache_.device_has_graphs_ && failures_ < kMostFailures;
}

std::unique_ptr<Graph> GraphSet::Capture(Stream& stream, const std::function<Status()>& enqueue) {
  Result<std::unique_ptr<Graph>> graph = stream.Capture([&] { return CatchExceptions(enqueue); });
  if (!graph.ok()) {
    ++failures_;
    ++cache_.failed_captures_;
    return nullptr;
  }
  if (*graph) {
    ++cache_.captures_;
  } else {
    cache_.device_has_graphs_ = false;
  }
  return *std::move(graph);
}

}  // namespace kernelserve::engine
