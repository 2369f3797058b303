// Weights that kernels have rearranged, kept while the tensors they came from stay the same.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <compare>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/core/kernel.h"
#include "server/engine/memory/memory_pool.h"

namespace kernelserve::engine {

struct PackedKey {
  struct Source {
    int input = 0;
    uint64_t tensor = 0;
    uint64_t version = 0;

    auto operator<=>(const Source&) const = default;
  };

  const Kernel* kernel = nullptr;
  std::string key;  // Packing::key.
  int64_t bytes = 0;
  std::vector<Source> sources;

  auto operator<=>(const PackedKey&) const = default;
};

// Holds finished packings only: a job inserts its own after its event, so any stream may read an
// entry at once. A job that holds an entry keeps its bytes alive. Safe to call from any thread.
class PackedCache {
 public:
  // Null on a miss.
  std::shared_ptr<Buffer> Find(const PackedKey& key);
  // Keeps the earlier entry when two jobs packed the same weights at once.
  void Insert(const PackedKey& key, std::shared_ptr<Buffer> packed);

  // Drops what was made from the tensor.
  void Forget(uint64_t tensor);
  // Drops the least recently used entry that no job holds. False when there is none.
  bool EvictOne();

  int64_t bytes() const;

 private:
  struct Entry {
    PackedKey key;
    std::shared_ptr<Buffer> packed;
  };
  using Position = std::list<Entry>::iterator;

  Position Erase(Position entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  // The least recently used entry comes first.
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<PackedKey, Position> by_key_ ABSL_GUARDED_BY(mutex_);
  // This spares most calls of Forget a scan.
  absl::flat_hash_map<uint64_t, int> uses_of_tensor_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kernelserve::engine
