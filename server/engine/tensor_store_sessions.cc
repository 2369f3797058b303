// The store's sessions, and the regions that they own.
#include <algorithm>
#include <limits>

#include "server/engine/session.h"

namespace kernelserve::engine {

Result<SessionInfo> TensorStore::OpenSession(double idle_seconds, std::string_view identity) {
  if (!(idle_seconds >= 0)) {
    return InvalidArgument("idle_seconds is ", idle_seconds, "; expected 0 or more");
  }
  if (idle_seconds == 0 || idle_seconds > limits_.session_idle_seconds) {
    idle_seconds = limits_.session_idle_seconds;
  }
  SessionInfo info = {NewName('s'), idle_seconds, limits_.session_bytes};
  const std::scoped_lock lock(mutex_);
  if (std::ssize(sessions_) >= limits_.sessions) {
    return ResourceExhausted("the server is at its limit of ", limits_.sessions, " sessions");
  }
  std::shared_ptr<Session> session = NewSession(identity, idle_seconds);
  std::optional<Reservation> slot = session->quota->sessions.TryReserve(1);
  if (!slot) {
    return ResourceExhausted("this identity is at its limit of ", session->quota->sessions.limit(),
                             " sessions");
  }
  session->slot = *std::move(slot);
  sessions_[info.name] = std::move(session);
  return info;
}

Result<std::shared_ptr<Session>> TensorStore::FindSession(std::string_view name,
                                                          std::string_view identity) {
  const std::scoped_lock lock(mutex_);
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Session> session, FindSessionLocked(name, identity));
  session->last_use = now_();
  return session;
}

Status TensorStore::CloseSession(std::string_view name, std::string_view identity) {
  if (name.empty()) {
    return InvalidArgument("the call names no session, and the default one cannot be closed");
  }
  const std::scoped_lock lock(mutex_);
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, FindSessionLocked(name, identity));
  session->End();
  sessions_.erase(std::string(name));
  return {};
}

std::shared_ptr<Session> TensorStore::NewStagingSession() const {
  const Budget any(std::numeric_limits<int64_t>::max());
  return std::make_shared<Session>(
      "", std::make_shared<Quota>(Quota{Budget(limits_.device_bytes), any, any}), 0, now_());
}

Status TensorStore::AddRegion(Session& session, const std::shared_ptr<Region>& region) {
  const std::scoped_lock lock(mutex_);
  if (session.ended) return NotFound("the session was closed while the call ran");
  if (std::ssize(session.regions) >= limits_.session_regions) {
    return ResourceExhausted("the session is at its limit of ", limits_.session_regions,
                             " regions");
  }
  const bool by_name = region->info().on_device || !region->info().key.empty();
  if (by_name && IsSharedByAnother(session.identity, region->object())) {
    return PermissionDenied("that memory is in use by another identity");
  }
  if (session.regions.emplace(region->info().name, region).second) return {};
  return AlreadyExists("the session already has a region of this name");
}

Result<std::shared_ptr<Region>> TensorStore::FindRegion(Session& session, std::string_view name) {
  const std::scoped_lock lock(mutex_);
  const auto found = session.regions.find(name);
  if (found != session.regions.end()) return found->second;
  return NotFound("region ", Quote(name), " was not found: it is not registered in this session");
}

std::vector<RegionInfo> TensorStore::ListRegions(Session& session) {
  std::vector<RegionInfo> infos;
  const std::scoped_lock lock(mutex_);
  infos.reserve(session.regions.size());
  for (const auto& [name, region] : session.regions) infos.push_back(region->info());
  return infos;
}

void TensorStore::RemoveRegion(Session& session, Region& region) {
  const std::scoped_lock lock(mutex_);
  // The name may have gone to another region since a first removal.
  if (!region.withdrawn.exchange(true)) session.regions.erase(region.info().name);
}

void TensorStore::Expire() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = now_();
  for (Sessions* sessions : {&sessions_, &default_sessions_}) {
    std::erase_if(*sessions, [&](const auto& entry) {
      Session& session = *entry.second;
      // New references are made only under the lock, so a count of one means no call is using it.
      if (entry.second.use_count() > 1) session.last_use = now;
      DropAbandonedUploads(session, now);
      return now - session.last_use > session.idle_limit;
    });
  }
  std::erase_if(quotas_, [](const auto& entry) { return entry.second.expired(); });
}

StoreUsage TensorStore::usage() const {
  const std::scoped_lock lock(mutex_);
  StoreUsage usage = {.tensors = static_cast<int>(preloaded_.size()),
                      .sessions = static_cast<int>(sessions_.size())};
  for (const Sessions* sessions : {&sessions_, &default_sessions_}) {
    for (const auto& [name, session] : *sessions) {
      usage.tensors += static_cast<int>(session->tensors.size());
      usage.regions += static_cast<int>(session->regions.size());
    }
  }
  return usage;
}

// Without authentication, callers are told apart only by their sessions.
std::shared_ptr<Session> TensorStore::NewSession(std::string_view identity, double idle_seconds) {
  std::weak_ptr<Quota> own;
  std::weak_ptr<Quota>& known = identity.empty() ? own : quotas_[std::string(identity)];
  std::shared_ptr<Quota> quota = known.lock();
  if (!quota) {
    known = quota = std::make_shared<Quota>(Quota{Budget(limits_.session_bytes),
                                                  Budget(limits_.session_tensors),
                                                  Budget(std::max(limits_.sessions / 2, 1))});
  }
  return std::make_shared<Session>(std::string(identity), std::move(quota), idle_seconds, now_());
}

Result<std::shared_ptr<Session>> TensorStore::FindSessionLocked(std::string_view name,
                                                                std::string_view identity) {
  if (name.empty()) {
    const auto found = default_sessions_.find(identity);
    if (found != default_sessions_.end()) return found->second;
    return default_sessions_.emplace(identity, NewSession(identity, limits_.session_idle_seconds))
        .first->second;
  }
  const auto found = sessions_.find(name);
  if (found != sessions_.end() && found->second->identity == identity) return found->second;
  return Missing("session", name,
                 "it was closed, or expired while idle, or belongs to another identity");
}

bool TensorStore::IsSharedByAnother(std::string_view identity, std::string_view object) const {
  for (const Sessions* sessions : {&sessions_, &default_sessions_}) {
    for (const auto& [name, session] : *sessions) {
      if (session->identity == identity) continue;
      const auto same = [&](const auto& entry) { return entry.second->object() == object; };
      if (std::ranges::any_of(session->regions, same)) return true;
    }
  }
  return false;
}

}  // namespace kernelserve::engine
