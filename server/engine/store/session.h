// What a session holds. Only TensorStore's own sources include this.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "server/engine/schedule/caller.h"
#include "server/engine/store/tensor_store.h"

namespace kernelserve::engine {

// Shared by the sessions of one identity.
struct Quota {
  Budget bytes;
  Budget tensors;
  Budget sessions;
  Budget program_bytes;
};

// The store's mutex guards every member that is not const.
class Session {
 public:
  struct ProgramEntry {
    Result<std::shared_ptr<StoredProgram>> program;  // Or why it can no longer run.
    std::string release_key;
    mutable Clock::time_point last_use;
  };

  Session(Owner opener, std::shared_ptr<Quota> shared_quota, double idle_seconds,
          Clock::time_point now)
      : owner(std::move(opener)),
        quota(std::move(shared_quota)),
        idle_limit(FromSeconds(idle_seconds)),
        last_use(now) {}

  // For whoever is short of quota.
  const char* quota_holder() const {
    return owner.identity.empty() ? "the session" : "this identity";
  }

  // Strangers use it, so it lists nothing.
  bool is_shared() const { return is_default && !owner.authenticated(); }

  Status CheckMayPublish(const std::string& release_key) const {
    if (ended) return NotFound("the session was closed while the call ran");
    if (release_key.empty() || std::ranges::count(released_keys, release_key) == 0) return {};
    return Cancelled("the call's release_key has been released");
  }

  // Also ends the programs that name it.
  void EraseTensor(const std::string& handle);

  void End() {
    ended = true;
    slot = {};
    programs.clear();
    tensors.clear();
    unsealed.clear();
    regions.clear();
  }

  const Owner owner;
  const std::shared_ptr<Quota> quota;
  Reservation slot;
  Clock::duration idle_limit;
  Clock::time_point last_use;
  bool is_default = false;
  Clock::time_point next_sweep;  // None of a default session's contents expires before this.
  bool ended = false;
  std::map<std::string, std::shared_ptr<Tensor>, std::less<>> tensors;
  std::set<std::string, std::less<>> unsealed;
  std::map<std::string, ProgramEntry, std::less<>> programs;
  std::deque<std::string> released_keys;  // The latest ones.
  std::map<std::string, std::shared_ptr<Region>, std::less<>> regions;
};

}  // namespace kernelserve::engine
