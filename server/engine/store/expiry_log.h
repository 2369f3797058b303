// Remembers what has expired lately, so that an error can say so.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "kernelserve/status.h"
#include "server/engine/common/limits.h"

namespace kernelserve::engine {

inline std::string ExpiredAfter(Clock::duration idle_limit) {
  return StrCat("it expired after ", ToMicros(idle_limit) / 1e6, " seconds without use");
}

// It keeps two generations of hashed names, and drops the older one when the newer is full, so its
// memory is bounded. Not thread-safe.
class ExpiryLog {
 public:
  void Add(std::string_view name, Clock::duration idle_limit) {
    if (newer_.size() >= kGenerationSize) {
      has_forgotten_ = !older_.empty();
      older_ = std::exchange(newer_, {});
    }
    newer_[Hash(name)] = idle_limit;
  }

  void Remove(std::string_view name) {
    newer_.erase(Hash(name));
    older_.erase(Hash(name));
  }

  // The idle time after which the name expired.
  std::optional<Clock::duration> Find(std::string_view name) const {
    for (const Generation* generation : {&newer_, &older_}) {
      const auto found = generation->find(Hash(name));
      if (found != generation->end()) return found->second;
    }
    return std::nullopt;
  }

  // True once a name that Find does not know may have expired all the same.
  bool has_forgotten() const { return has_forgotten_; }

 private:
  using Generation = absl::flat_hash_map<size_t, Clock::duration>;
  static constexpr size_t kGenerationSize = 100'000;

  static size_t Hash(std::string_view name) { return std::hash<std::string_view>()(name); }

  Generation newer_;
  Generation older_;
  bool has_forgotten_ = false;
};

}  // namespace kernelserve::engine
