// Keeps the reads and changes of each tensor in their order of admission.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <set>
#include <span>

namespace kernelserve::engine {

struct Access {
  uint64_t tensor = 0;
  bool changes = false;
};

// Jobs are numbered in their order of admission. Not thread-safe.
class AccessOrder {
 public:
  void Add(uint64_t job, std::span<const Access> accesses) {
    for (const Access& access : accesses) {
      Users& users = users_[access.tensor];
      users.all.insert(job);
      if (access.changes) users.changing.insert(job);
    }
  }

  // A read waits for earlier changes, and a change for everything earlier.
  bool IsTurnOf(uint64_t job, std::span<const Access> accesses) const {
    for (const Access& access : accesses) {
      const Users& users = users_.at(access.tensor);
      const std::set<uint64_t>& conflicts = access.changes ? users.all : users.changing;
      if (!conflicts.empty() && *conflicts.begin() < job) return false;
    }
    return true;
  }

  void Remove(uint64_t job, std::span<const Access> accesses) {
    for (const Access& access : accesses) {
      Users& users = users_[access.tensor];
      users.all.erase(job);
      users.changing.erase(job);
      if (users.all.empty()) users_.erase(access.tensor);
    }
  }

 private:
  struct Users {
    std::set<uint64_t> all;
    std::set<uint64_t> changing;
  };

  absl::flat_hash_map<uint64_t, Users> users_;
};

}  // namespace kernelserve::engine
