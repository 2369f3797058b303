// The store's sessions, and the regions that they own.
#include <algorithm>
#include <limits>

#include "server/engine/store/session.h"

namespace kernelserve::engine {
namespace {

// Callers choose the names of regions, so the log of expiries keeps each owner's apart.
std::string RegionKey(const Owner& owner, std::string_view name) {
  return StrCat(Quote(owner.identity), owner.unix_user.value_or(UINT32_MAX), " ", name);
}

}  // namespace

Result<SessionInfo> TensorStore::OpenSession(double idle_seconds, const Owner& owner) {
  if (!(idle_seconds >= 0)) {
    return InvalidArgument("idle_seconds is ", idle_seconds, "; expected 0 or more");
  }
  if (idle_seconds == 0 || idle_seconds > limits_.session_idle_seconds) {
    idle_seconds = limits_.session_idle_seconds;
  }
  SessionInfo info = {NewName('s'), idle_seconds, limits_.session_bytes};
  const absl::MutexLock lock(&mutex_);
  if (std::ssize(sessions_) >= limits_.sessions) {
    return ResourceExhausted("the server is at its limit of ", limits_.sessions, " sessions");
  }
  std::shared_ptr<Session> session = NewSession(owner, idle_seconds);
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
                                                          const Owner& owner) {
  const absl::MutexLock lock(&mutex_);
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Session> session, FindSessionLocked(name, owner));
  session->last_use = now_();
  return session;
}

Status TensorStore::CloseSession(std::string_view name, const Owner& owner) {
  if (name.empty()) {
    return InvalidArgument("the call names no session, and the default one cannot be closed");
  }
  const absl::MutexLock lock(&mutex_);
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, FindSessionLocked(name, owner));
  session->End();
  sessions_.erase(std::string(name));
  return {};
}

std::shared_ptr<Session> TensorStore::NewStagingSession() const {
  const Budget any(std::numeric_limits<int64_t>::max());
  return std::make_shared<Session>(
      Owner(), std::make_shared<Quota>(Quota{Budget(limits_.device_bytes), any, any, any}), 0,
      now_());
}

Status TensorStore::AddRegion(Session& session, const std::shared_ptr<Region>& region) {
  const absl::MutexLock lock(&mutex_);
  if (session.ended) return NotFound("the session was closed while the call ran");
  if (std::ssize(session.regions) >= limits_.session_regions) {
    return ResourceExhausted("the session is at its limit of ", limits_.session_regions,
                             " regions");
  }
  const bool by_name = region->info().on_device || !region->info().key.empty();
  if (by_name && IsSharedByAnother(session.owner, region->object())) {
    return PermissionDenied("that memory is in use by another identity");
  }
  region->last_use = now_();
  if (session.is_default) expired_.Remove(RegionKey(session.owner, region->info().name));
  if (session.regions.emplace(region->info().name, region).second) return {};
  return AlreadyExists("the session already has a region of this name");
}

Result<std::shared_ptr<Region>> TensorStore::FindRegion(Session& session, std::string_view name) {
  const absl::MutexLock lock(&mutex_);
  const auto found = session.regions.find(name);
  if (found != session.regions.end()) {
    if (session.is_default) found->second->last_use = now_();
    return found->second;
  }
  const auto idle_limit =
      session.is_default ? expired_.Find(RegionKey(session.owner, name)) : std::nullopt;
  return NotFound("region ", Quote(name), " was not found: ",
                  idle_limit ? ExpiredAfter(*idle_limit) : "it is not registered in this session");
}

std::vector<RegionInfo> TensorStore::ListRegions(Session& session) {
  std::vector<RegionInfo> infos;
  const absl::MutexLock lock(&mutex_);
  infos.reserve(session.regions.size());
  for (const auto& [name, region] : session.regions) infos.push_back(region->info());
  return infos;
}

void TensorStore::RemoveRegion(Session& session, Region& region) {
  const absl::MutexLock lock(&mutex_);
  // The name may have gone to another region since a first removal.
  if (!region.withdrawn.exchange(true)) session.regions.erase(region.info().name);
}

void TensorStore::Expire() {
  const absl::MutexLock lock(&mutex_);
  const Clock::time_point now = now_();
  std::erase_if(sessions_, [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!ExpireIfIdle(entry.second, now)) return false;
    expired_.Add(entry.first, entry.second->idle_limit);
    return true;
  });
  std::erase_if(default_sessions_, [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (now >= entry.second->next_sweep) DropIdleContents(*entry.second, now);
    return ExpireIfIdle(entry.second, now);
  });
  absl::erase_if(quotas_by_identity_, [](const auto& entry) { return entry.second.expired(); });
}

bool TensorStore::ExpireIfIdle(const std::shared_ptr<Session>& session, Clock::time_point now) {
  // New references are made only under the lock, so a count of one means that no call is using it.
  if (session.use_count() > 1) session->last_use = now;
  DropAbandonedUploads(*session, now);
  if (now - session->last_use <= session->idle_limit) return false;
  DropIdleContents(*session, now);
  for (const auto& [handle, tensor] : session->tensors) expired_.Add(handle, session->idle_limit);
  for (const auto& [handle, entry] : session->programs) expired_.Add(handle, session->idle_limit);
  return true;
}

void TensorStore::DropIdleContents(Session& session, Clock::time_point now) {
  if (!session.is_default) return;
  Clock::time_point oldest = now;
  const auto is_idle = [&](const auto& pointer, Clock::time_point& last_use) {
    if (pointer.use_count() > 1) last_use = now;
    if (now - last_use > session.idle_limit) return true;
    oldest = std::min(oldest, last_use);
    return false;
  };
  // A tensor that a program names counts as in use, so programs go first.
  std::erase_if(session.programs, [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    static const std::shared_ptr<StoredProgram> kEnded;
    const Session::ProgramEntry& held = entry.second;
    if (!is_idle(held.program.ok() ? *held.program : kEnded, held.last_use)) return false;
    expired_.Add(entry.first, session.idle_limit);
    return true;
  });
  std::erase_if(session.tensors, [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!is_idle(entry.second, entry.second->last_use_)) return false;
    session.unsealed.erase(entry.first);
    expired_.Add(entry.first, session.idle_limit);
    return true;
  });
  std::erase_if(session.regions, [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!is_idle(entry.second, entry.second->last_use)) return false;
    expired_.Add(RegionKey(session.owner, entry.first), session.idle_limit);
    return true;
  });
  // A sweep holds the lock while it visits everything, so it is worth being a little late.
  session.next_sweep = std::max(oldest + session.idle_limit, now + (session.idle_limit / 100));
}

StoreUsage TensorStore::usage() const {
  const absl::MutexLock lock(&mutex_);
  StoreUsage usage = {.sessions = static_cast<int>(sessions_.size()),
                      .programs = static_cast<int>(models_.size())};
  for (const auto& [name, tensor] : preloaded_) usage.tensors += tensor.ok() ? 1 : 0;
  for (const Session* session : AllSessions()) {
    usage.tensors += static_cast<int>(session->tensors.size());
    usage.programs += static_cast<int>(session->programs.size());
    usage.regions += static_cast<int>(session->regions.size());
  }
  return usage;
}

// Without authentication, callers are told apart only by their sessions.
std::shared_ptr<Session> TensorStore::NewSession(const Owner& owner, double idle_seconds) {
  std::weak_ptr<Quota> own;
  std::weak_ptr<Quota>& known = owner.identity.empty() ? own : quotas_by_identity_[owner.identity];
  std::shared_ptr<Quota> quota = known.lock();
  if (!quota) {
    known = quota = std::make_shared<Quota>(
        Quota{Budget(limits_.session_bytes), Budget(limits_.session_tensors),
              Budget(std::max(limits_.sessions / 2, 1)), Budget(ClientShare(limits_.host_bytes))});
  }
  return std::make_shared<Session>(owner, std::move(quota), idle_seconds, now_());
}

// A session's name is a secret, so whoever has it may come by the network or by the socket.
Result<std::shared_ptr<Session>> TensorStore::FindSessionLocked(std::string_view name,
                                                                const Owner& owner) {
  if (name.empty()) {
    if (const auto found = default_sessions_.find(owner); found != default_sessions_.end()) {
      return found->second;
    }
    const std::shared_ptr<Session> session = NewSession(owner, limits_.session_idle_seconds);
    session->is_default = true;
    return default_sessions_[owner] = session;
  }
  const auto found = sessions_.find(name);
  if (found != sessions_.end() && found->second->owner.identity == owner.identity) {
    return found->second;
  }
  return Missing("session", name, "it was closed, or belongs to another identity")
      .WithReason(ErrorReason::kSessionLost);
}

std::vector<const Session*> TensorStore::AllSessions() const {
  std::vector<const Session*> all;
  all.reserve(sessions_.size() + default_sessions_.size());
  for (const auto& [name, session] : sessions_) all.push_back(session.get());
  for (const auto& [owner, session] : default_sessions_) all.push_back(session.get());
  return all;
}

bool TensorStore::IsSharedByAnother(const Owner& owner, std::string_view object) const {
  const auto same = [&](const auto& entry) { return entry.second->object() == object; };
  return std::ranges::any_of(AllSessions(), [&](const Session* session) {
    return session->owner != owner && std::ranges::any_of(session->regions, same);
  });
}

}  // namespace kernelserve::engine
