#include "server/engine/memory/packed_cache.h"

#include <algorithm>

namespace kernelserve::engine {

std::shared_ptr<Buffer> PackedCache::Find(const PackedKey& key) {
  const absl::MutexLock lock(&mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  entries_.splice(entries_.end(), entries_, found->second);
  return found->second->packed;
}

void PackedCache::Insert(const PackedKey& key, std::shared_ptr<Buffer> packed) {
  const absl::MutexLock lock(&mutex_);
  if (by_key_.contains(key)) return;
  bytes_ += packed->bytes();
  by_key_[key] = entries_.insert(entries_.end(), {key, std::move(packed)});
  for (const PackedKey::Source& source : key.sources) ++uses_of_tensor_[source.tensor];
}

void PackedCache::Forget(uint64_t tensor) {
  const absl::MutexLock lock(&mutex_);
  for (auto entry = entries_.begin(); uses_of_tensor_.contains(tensor);) {
    const bool uses =
        std::ranges::count(entry->key.sources, tensor, &PackedKey::Source::tensor) > 0;
    entry = uses ? Erase(entry) : std::next(entry);
  }
}

bool PackedCache::EvictOne() {
  const absl::MutexLock lock(&mutex_);
  const auto unused = std::ranges::find_if(
      entries_, [](const Entry& entry) { return entry.packed.use_count() == 1; });
  if (unused == entries_.end()) return false;
  Erase(unused);
  return true;
}

int64_t PackedCache::bytes() const {
  const absl::MutexLock lock(&mutex_);
  return bytes_;
}

PackedCache::Position PackedCache::Erase(Position entry) {
  for (const PackedKey::Source& source : entry->key.sources) {
    if (--uses_of_tensor_[source.tensor] == 0) uses_of_tensor_.erase(source.tensor);
  }
  bytes_ -= entry->packed->bytes();
  by_key_.erase(entry->key);
  return entries_.erase(entry);
}

}  // namespace kernelserve::engine
