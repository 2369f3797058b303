// Keeps the reads and changes of each tensor in their order of admission.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <memory>
#include <set>
#include <vector>

namespace kernelserve::engine {

struct Access {
  uint64_t tensor = 0;
  bool changes = false;
};

// The accesses that every call of a stored program makes. Jobs share it, so that ordering one costs
// nothing for each of a model's weights.
class AccessSet {
 public:
  void Add(const Access& access);
  // One of the two changes a tensor that the other uses.
  bool ConflictsWith(const Access& access) const;
  bool ConflictsWithSet(const AccessSet& other) const;

 private:
  absl::flat_hash_map<uint64_t, bool> changes_;  // By tensor.
  std::vector<Access> changed_;
};

struct Accesses {
  std::vector<Access> own;
  std::shared_ptr<const AccessSet> stored = nullptr;

  bool empty() const { return own.empty() && !stored; }
};

// Jobs are numbered in their order of admission. Not thread-safe.
class AccessOrder {
 public:
  void Add(uint64_t job, const Accesses& accesses);
  // A read waits for earlier changes, and a change for everything earlier.
  bool IsTurnOf(uint64_t job, const Accesses& accesses) const;
  void Remove(uint64_t job, const Accesses& accesses);

 private:
  struct Users {
    std::set<uint64_t> all;
    std::set<uint64_t> changing;
  };

  absl::flat_hash_map<uint64_t, Users> users_;                         // By tensor.
  absl::flat_hash_map<const AccessSet*, std::set<uint64_t>> callers_;  // Of each stored program.
};

}  // namespace kernelserve::engine
