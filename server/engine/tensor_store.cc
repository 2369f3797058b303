#include "server/engine/tensor_store.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>
#include <set>
#include <system_error>

namespace kernelserve::engine {

// All but the budgets is guarded by the store's mutex.
class Session {
 public:
  Session(const Limits& limits, double idle_seconds, Clock::time_point now)
      : bytes(limits.session_bytes),
        slots(limits.session_tensors),
        idle_limit(FromSeconds(idle_seconds)),
        last_use(now) {}

  void ReleaseAll() {
    tensors.clear();
    unsealed.clear();
  }

  Budget bytes;
  Budget slots;
  Clock::duration idle_limit;
  Clock::time_point last_use;
  bool ended = false;
  std::map<std::string, std::shared_ptr<Tensor>, std::less<>> tensors;
  std::set<std::string, std::less<>> unsealed;
};

namespace {

// Names are "<kind>-<epoch>-<secret>".
constexpr size_t kEpochBytes = 6;
constexpr size_t kSecretBytes = 16;
constexpr size_t kNameLength = 3 + (2 * (kEpochBytes + kSecretBytes));

template <size_t kBytes>
std::string RandomHex() {
  std::array<uint8_t, kBytes> bytes = {};
  if (getentropy(bytes.data(), kBytes) != 0) {
    throw std::system_error(errno, std::generic_category(), "getentropy");
  }
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const uint8_t byte : bytes) hex += {kDigits[byte >> 4], kDigits[byte & 15]};
  return hex;
}

}  // namespace

Tensor::Tensor(uint64_t id, std::string handle, const TensorSpec& spec, PackedCache& packed)
    : id_(id), handle_(std::move(handle)), spec_(spec), packed_(packed), written_(spec.bytes()) {}

void Tensor::MarkChanged() {
  ++version_;
  packed_.Forget(id_);
}

TensorStore::TensorStore(MemoryManager& memory, const Limits& limits, NowFn now)
    : memory_(memory), limits_(limits), now_(std::move(now)), epoch_(RandomHex<kEpochBytes>()) {
  sessions_[""] = std::make_shared<Session>(limits_, limits_.session_idle_seconds, now_());
}

Result<SessionInfo> TensorStore::OpenSession(double idle_seconds) {
  if (!(idle_seconds >= 0)) {
    return InvalidArgument("idle_seconds is ", idle_seconds, "; expected 0 or more");
  }
  if (idle_seconds == 0 || idle_seconds > limits_.session_idle_seconds) {
    idle_seconds = limits_.session_idle_seconds;
  }
  SessionInfo info = {NewName('s'), idle_seconds, limits_.session_bytes};
  const std::scoped_lock lock(mutex_);
  if (std::ssize(sessions_) > limits_.sessions) {
    return ResourceExhausted("the server is at its limit of ", limits_.sessions, " sessions");
  }
  sessions_[info.name] = std::make_shared<Session>(limits_, idle_seconds, now_());
  return info;
}

Result<std::shared_ptr<Session>> TensorStore::FindSession(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Session> session, FindSessionLocked(name));
  session->last_use = now_();
  return session;
}

Status TensorStore::CloseSession(std::string_view name) {
  if (name.empty()) {
    return InvalidArgument("the call names no session, and the default one cannot be closed");
  }
  const std::scoped_lock lock(mutex_);
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, FindSessionLocked(name));
  session->ended = true;
  session->ReleaseAll();
  sessions_.erase(std::string(name));
  return {};
}

Result<std::shared_ptr<Tensor>> TensorStore::NewTensor(Session& session, const TensorSpec& spec) {
  KS_RETURN_IF_ERROR(spec.Validate());
  KS_ASSIGN_OR_RETURN(Reservation promise, memory_.PromiseResident(BlockBytes(spec.bytes())));
  std::optional<Reservation> bytes = session.bytes.TryReserve(spec.bytes());
  if (!bytes) {
    return ResourceExhausted(spec, " takes ", spec.bytes(), " bytes, but the session already uses ",
                             session.bytes.used(), " of its quota of ", session.bytes.limit());
  }
  std::optional<Reservation> slot = session.slots.TryReserve(1);
  if (!slot) {
    return ResourceExhausted("the session is at its limit of ", session.slots.limit(), " tensors");
  }
  auto tensor = std::make_shared<Tensor>(next_id_++, NewName('t'), spec, memory_.packed());
  tensor->promise_ = std::move(promise);
  tensor->quota_bytes_ = *std::move(bytes);
  tensor->quota_slot_ = *std::move(slot);
  return tensor;
}

Status TensorStore::Publish(Session& session, std::span<const std::shared_ptr<Tensor>> tensors,
                            bool sealed) {
  if (tensors.empty()) return {};
  const std::scoped_lock lock(mutex_);
  if (session.ended) return NotFound("the session was closed while the call ran");
  for (const std::shared_ptr<Tensor>& tensor : tensors) {
    tensor->sealed_ = sealed;
    tensor->last_write_ = now_();
    session.tensors[tensor->handle_] = tensor;
    if (!sealed) session.unsealed.insert(tensor->handle_);
  }
  return {};
}

Result<std::shared_ptr<Tensor>> TensorStore::FindSealed(Session& session, std::string_view handle) {
  const std::scoped_lock lock(mutex_);
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor, FindLocked(session, handle));
  if (tensor->sealed_) return tensor;
  return FailedPrecondition("tensor ", Quote(handle),
                            " is not sealed; write every byte, then call SealTensor");
}

Result<std::vector<TensorInfo>> TensorStore::List(Session& session,
                                                  std::span<const std::string> handles) {
  std::vector<TensorInfo> infos;
  const std::scoped_lock lock(mutex_);
  if (handles.empty()) {
    for (const auto& [handle, tensor] : session.tensors) infos.push_back(tensor->info());
  }
  for (const std::string& handle : handles) {
    KS_ASSIGN_OR_RETURN(const std::shared_ptr<Tensor> tensor, FindLocked(session, handle));
    infos.push_back(tensor->info());
  }
  return infos;
}

Status TensorStore::Release(Session& session, std::span<const std::string> handles) {
  Status status;
  const std::scoped_lock lock(mutex_);
  for (const std::string& handle : handles) {
    if (status.ok()) status = FindLocked(session, handle).status();
    if (status.ok() && preloaded_.contains(handle)) {
      status =
          FailedPrecondition("tensor ", Quote(handle), " is preloaded, so it is never released");
    }
    session.tensors.erase(handle);
    session.unsealed.erase(handle);
  }
  return status;
}

Result<std::shared_ptr<Tensor>> TensorStore::BeginWrite(Session& session, std::string_view handle,
                                                        uint64_t offset, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor, FindLocked(session, handle));
  if (tensor->sealed_) {
    return FailedPrecondition("tensor ", Quote(handle), " is sealed, and cannot be written");
  }
  const auto size = static_cast<uint64_t>(tensor->spec().bytes());
  if (offset > size || static_cast<uint64_t>(bytes) > size - offset) {
    return OutOfRange("a chunk of ", bytes, " bytes at offset ", offset, " passes the end of ",
                      tensor->spec(), ", which has ", size, " bytes");
  }
  ++tensor->writes_in_flight_;
  return tensor;
}

Status TensorStore::EndWrite(Tensor& tensor, ByteRange written) {
  const std::scoped_lock lock(mutex_);
  --tensor.writes_in_flight_;
  if (written.end > written.begin) tensor.last_write_ = now_();
  return tensor.written_.Add(written);
}

Result<TensorInfo> TensorStore::Seal(Session& session, std::string_view handle) {
  const std::scoped_lock lock(mutex_);
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<Tensor> tensor, FindLocked(session, handle));
  if (tensor->sealed_) return tensor->info();
  if (tensor->writes_in_flight_ > 0) {
    return FailedPrecondition("cannot seal tensor ", Quote(handle), ": a write is in progress");
  }
  if (const std::optional<ByteRange> gap = tensor->written_.FirstGap()) {
    return FailedPrecondition("cannot seal tensor ", Quote(handle), ": bytes ", gap->begin, " to ",
                              gap->end, " of ", tensor->spec().bytes(), " are not written");
  }
  tensor->sealed_ = true;
  session.unsealed.erase(tensor->handle_);
  return tensor->info();
}

std::shared_ptr<Session> TensorStore::NewStagingSession() const {
  Limits limits = limits_;
  limits.session_bytes = limits.device_bytes;
  limits.session_tensors = std::numeric_limits<int>::max();
  return std::make_shared<Session>(limits, 0, now_());
}

Status TensorStore::Preload(Session& staging, std::string_view handle, const std::string& name) {
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<Tensor> tensor, FindSealed(staging, handle));
  const std::scoped_lock lock(mutex_);
  if (!preloaded_.emplace(name, tensor).second) {
    return InvalidArgument("another preloaded tensor has this name");
  }
  staging.tensors.erase(tensor->handle_);
  tensor->handle_ = name;
  tensor->preloaded_ = true;
  tensor->quota_bytes_ = {};
  tensor->quota_slot_ = {};
  return {};
}

void TensorStore::Expire() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = now_();
  for (auto entry = sessions_.begin(); entry != sessions_.end();) {
    Session& session = *entry->second;
    // New references are made only under the lock, so a count of one means no call is using it.
    if (entry->second.use_count() > 1) session.last_use = now;
    const bool idle = now - session.last_use > session.idle_limit;
    if (idle) session.ReleaseAll();
    DropAbandonedUploads(session, now);
    entry = idle && !entry->first.empty() ? sessions_.erase(entry) : std::next(entry);
  }
}

StoreUsage TensorStore::usage() const {
  const std::scoped_lock lock(mutex_);
  StoreUsage usage = {.tensors = static_cast<int>(preloaded_.size()),
                      .sessions = static_cast<int>(sessions_.size()) - 1};
  for (const auto& [name, session] : sessions_) {
    usage.tensors += static_cast<int>(session->tensors.size());
  }
  return usage;
}

std::string TensorStore::NewName(char kind) const {
  return std::string{kind, '-'} + epoch_ + '-' + RandomHex<kSecretBytes>();
}

Status TensorStore::Missing(std::string_view what, std::string_view name,
                            std::string_view reasons) const {
  if (name.size() != kNameLength || name[1] != '-') {
    reasons = "it is not a name that this server gives out or has preloaded";
  } else if (name.substr(2, epoch_.size()) != epoch_) {
    reasons = "the server restarted since it was made, or it was made by another server";
  }
  return NotFound(what, " ", Quote(name), " was not found: ", reasons);
}

Result<std::shared_ptr<Tensor>> TensorStore::FindLocked(Session& session,
                                                        std::string_view handle) const {
  const auto found = session.tensors.find(handle);
  if (found != session.tensors.end()) return found->second;
  const auto shared = preloaded_.find(handle);
  if (shared != preloaded_.end()) return shared->second;
  return Missing("tensor", handle, "it was released, expired, or belongs to another session");
}

Result<std::shared_ptr<Session>> TensorStore::FindSessionLocked(std::string_view name) const {
  const auto found = sessions_.find(name);
  if (found != sessions_.end()) return found->second;
  return Missing("session", name, "it was closed, or expired while idle");
}

void TensorStore::DropAbandonedUploads(Session& session, Clock::time_point now) const {
  const Clock::time_point cutoff = now - FromSeconds(limits_.upload_idle_seconds);
  std::erase_if(session.unsealed, [&](const std::string& handle) {
    const Tensor& tensor = *session.tensors.at(handle);
    if (tensor.writes_in_flight_ > 0 || tensor.last_write_ >= cutoff) return false;
    session.tensors.erase(handle);
    return true;
  });
}

}  // namespace kernelserve::engine
