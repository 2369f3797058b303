#include "server/engine/schedule/access_order.h"

#include <algorithm>
#include <utility>

namespace kernelserve::engine {
namespace {

bool HasEarlier(const std::set<uint64_t>& jobs, uint64_t job) {
  return !jobs.empty() && *jobs.begin() < job;
}

bool AnyConflicts(const std::vector<Access>& accesses, const AccessSet& set) {
  return std::ranges::any_of(accesses, [&](const Access& one) { return set.ConflictsWith(one); });
}

}  // namespace

void AccessSet::Add(const Access& access) {
  bool& changes = changes_[access.tensor];
  if (access.changes && !std::exchange(changes, true)) changed_.push_back(access);
}

bool AccessSet::ConflictsWith(const Access& access) const {
  const auto found = changes_.find(access.tensor);
  return found != changes_.end() && (found->second || access.changes);
}

bool AccessSet::ConflictsWithSet(const AccessSet& other) const {
  return AnyConflicts(changed_, other) || AnyConflicts(other.changed_, *this);
}

void AccessOrder::Add(uint64_t job, const Accesses& accesses) {
  for (const Access& access : accesses.own) {
    Users& users = users_[access.tensor];
    users.all.insert(job);
    if (access.changes) users.changing.insert(job);
  }
  if (accesses.stored) callers_[accesses.stored.get()].insert(job);
}

bool AccessOrder::IsTurnOf(uint64_t job, const Accesses& accesses) const {
  for (const Access& access : accesses.own) {
    const Users& users = users_.at(access.tensor);
    if (HasEarlier(access.changes ? users.all : users.changing, job)) return false;
  }
  const AccessSet* const stored = accesses.stored.get();
  for (const auto& [other, jobs] : callers_) {
    if (!HasEarlier(jobs, job)) continue;
    if (AnyConflicts(accesses.own, *other)) return false;
    if (stored != nullptr && stored->ConflictsWithSet(*other)) return false;
  }
  return stored == nullptr || users_.empty() ||
         std::ranges::none_of(users_, [&](const auto& entry) {
           const auto& [tensor, users] = entry;
           return HasEarlier(users.all, job) &&
                  stored->ConflictsWith({tensor, HasEarlier(users.changing, job)});
         });
}

void AccessOrder::Remove(uint64_t job, const Accesses& accesses) {
  for (const Access& access : accesses.own) {
    Users& users = users_[access.tensor];
    users.all.erase(job);
    users.changing.erase(job);
    if (users.all.empty()) users_.erase(access.tensor);
  }
  if (!accesses.stored) return;
  const auto callers = callers_.find(accesses.stored.get());
  callers->second.erase(job);
  if (callers->second.empty()) callers_.erase(callers);
}

}  // namespace kernelserve::engine
