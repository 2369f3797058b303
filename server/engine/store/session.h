// What a session holds. Only TensorStore's own sources include this.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "server/engine/store/tensor_store.h"

namespace kernelserve::engine {

// Shared by the sessions of one identity.
struct Quota {
  Budget bytes;
  Budget tensors;
  Budget sessions;
};

// The store's mutex guards every member that is not const.
class Session {
 public:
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

  void End() {
    ended = true;
    slot = {};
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
  std::deque<std::string> released_keys;  // The latest ones.
  std::map<std::string, std::shared_ptr<Region>, std::less<>> regions;
};

}  // namespace kernelserve::engine
