#include "server/engine/store/tensor_store.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_format.h>

#include <algorithm>

#include "server/engine/store/random_name.h"
#include "server/engine/store/session.h"

namespace kernelserve::engine {
namespace {

// Names are "<kind>-<epoch>-<secret>".
constexpr size_t kEpochBytes = 6;
constexpr size_t kNameLength = 3 + (2 * (kEpochBytes + kSecretBytes));

}  // namespace

Tensor::Tensor(uint64_t id, std::string handle, const TensorSpec& spec, PackedCache& packed)
    : id_(id), handle_(std::move(handle)), spec_(spec), packed_(packed), written_(spec.bytes()) {}

void Tensor::MarkChanged() {
  ++version_;
  packed_.Forget(id_);
}

Status AllocateTensors(MemoryManager& memory, std::span<const std::shared_ptr<Tensor>> tensors) {
  if (tensors.empty()) return {};
  int64_t total = 0;
  for (const auto& tensor : tensors) total += BlockBytes(tensor->spec().bytes());
  KS_ASSIGN_OR_RETURN(Reservation reserved, memory.ReserveDevice(total));
  std::vector<Buffer> buffers(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    KS_ASSIGN_OR_RETURN(buffers[i], memory.AllocateDevice(reserved, tensors[i]->spec().bytes()));
  }
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i]->set_memory(std::move(buffers[i]));
  return {};
}

TensorStore::TensorStore(MemoryManager& memory, const Limits& limits, NowFn now)
    : memory_(memory), limits_(limits), now_(std::move(now)), epoch_(RandomHex<kEpochBytes>()) {}

Result<std::shared_ptr<Tensor>> TensorStore::NewTensor(Session& session, const TensorSpec& spec,
                                                       bool undelivered) {
  KS_RETURN_IF_ERROR(spec.Validate());
  KS_ASSIGN_OR_RETURN(Reservation promise, memory_.PromiseResident(BlockBytes(spec.bytes())));
  Quota& quota = *session.quota;
  std::optional<Reservation> bytes = quota.bytes.TryReserve(spec.bytes());
  while (!bytes && memory_.graphs().EvictOne(&quota.bytes)) {
    bytes = quota.bytes.TryReserve(spec.bytes());
  }
  if (!bytes) {
    return ResourceExhausted(spec, " takes ", spec.bytes(), " bytes, but ", session.quota_holder(),
                             " already uses ", quota.bytes.used(), " of its quota of ",
                             quota.bytes.limit());
  }
  std::optional<Reservation> slot = quota.tensors.TryReserve(1);
  if (!slot) {
    return ResourceExhausted(session.quota_holder(), " is at its limit of ", quota.tensors.limit(),
                             " tensors");
  }
  auto tensor = std::make_shared<Tensor>(NewId(), NewName('t'), spec, memory_.packed());
  tensor->promise_ = std::move(promise);
  tensor->quota_bytes_ = *std::move(bytes);
  tensor->quota_slot_ = *std::move(slot);
  if (undelivered) {
    KS_ASSIGN_OR_RETURN(tensor->undelivered_, undelivered_.Reserve(1, "undelivered results"));
  }
  return tensor;
}

Status TensorStore::Publish(Session& session, std::span<const std::shared_ptr<Tensor>> tensors,
                            bool sealed, const std::string& release_key) {
  if (tensors.empty()) return {};
  const absl::MutexLock lock(&mutex_);
  KS_RETURN_IF_ERROR(session.CheckMayPublish(release_key));
  for (const std::shared_ptr<Tensor>& tensor : tensors) {
    tensor->sealed_ = sealed;
    tensor->release_key_ = release_key;
    tensor->last_write_ = tensor->last_use_ = now_();
    session.tensors[tensor->handle_] = tensor;
    if (!sealed) session.unsealed.insert(tensor->handle_);
  }
  return {};
}

Result<std::shared_ptr<Tensor>> TensorStore::FindSealed(Session& session, std::string_view handle) {
  const absl::MutexLock lock(&mutex_);
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor, FindLocked(session, handle));
  if (tensor->sealed_) return tensor;
  return FailedPrecondition("tensor ", Quote(handle),
                            " is not sealed; write every byte, then call SealTensor");
}

Result<std::vector<TensorInfo>> TensorStore::List(Session& session,
                                                  std::span<const std::string> handles) {
  std::vector<TensorInfo> infos;
  const absl::MutexLock lock(&mutex_);
  if (handles.empty() && !session.is_shared()) {
    for (const auto& [handle, tensor] : session.tensors) infos.push_back(tensor->info());
  }
  for (const std::string& handle : handles) {
    KS_ASSIGN_OR_RETURN(const std::shared_ptr<Tensor> tensor, FindLocked(session, handle));
    infos.push_back(tensor->info());
  }
  return infos;
}

std::vector<TensorInfo> TensorStore::ListPreloaded() const {
  std::vector<TensorInfo> infos;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [name, tensor] : preloaded_) {
    if (tensor.ok()) infos.push_back((*tensor)->info());
  }
  return infos;
}

Status TensorStore::Release(Session& session, std::span<const std::string> handles) {
  Status status;
  const absl::MutexLock lock(&mutex_);
  for (const std::string& handle : handles) {
    if (status.ok()) status = FindLocked(session, handle).status();
    if (status.ok() && preloaded_.contains(handle)) {
      status =
          FailedPrecondition("tensor ", Quote(handle), " is preloaded, so it is never released");
    }
    session.EraseTensor(handle);
  }
  return status;
}

void TensorStore::ReleaseByKeys(Session& session, std::span<const std::string> keys) {
  constexpr size_t kRememberedKeys = 256;
  if (keys.empty()) return;
  absl::flat_hash_set<std::string> wanted(keys.begin(), keys.end());
  wanted.erase("");
  const absl::MutexLock lock(&mutex_);
  std::erase_if(session.programs,
                [&](const auto& entry) { return wanted.contains(entry.second.release_key); });
  for (auto next = session.tensors.begin(); next != session.tensors.end();) {
    const auto& [handle, tensor] = *next++;
    if (wanted.contains(tensor->release_key_)) session.EraseTensor(handle);
  }
  for (const std::string& key : keys) {
    session.released_keys.push_back(key);
    if (session.released_keys.size() > kRememberedKeys) session.released_keys.pop_front();
  }
}

Result<std::shared_ptr<Tensor>> TensorStore::BeginWrite(Session& session, std::string_view handle,
                                                        uint64_t offset, int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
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
  const absl::MutexLock lock(&mutex_);
  --tensor.writes_in_flight_;
  if (written.end > written.begin) tensor.last_write_ = now_();
  return tensor.written_.Add(written);
}

Result<TensorInfo> TensorStore::Seal(Session& session, std::string_view handle) {
  const absl::MutexLock lock(&mutex_);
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

Status TensorStore::Preload(Session& staging, std::string_view handle, const std::string& name) {
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<Tensor> tensor, FindSealed(staging, handle));
  const absl::MutexLock lock(&mutex_);
  KS_RETURN_IF_ERROR(AddPreloaded(name, tensor));
  staging.tensors.erase(tensor->handle_);
  tensor->handle_ = name;
  tensor->preloaded_ = true;
  tensor->quota_bytes_ = {};
  tensor->quota_slot_ = {};
  return {};
}

Status TensorStore::PreloadUnusable(const std::string& name, std::string_view why) {
  const absl::MutexLock lock(&mutex_);
  return AddPreloaded(
      name, FailedPrecondition("preloaded tensor ", Quote(name), " cannot be used: ", why));
}

Status TensorStore::AddPreloaded(const std::string& name, Result<std::shared_ptr<Tensor>> tensor) {
  if (name.empty()) return InvalidArgument("a preloaded tensor needs a name");
  if (preloaded_.emplace(name, std::move(tensor)).second) return {};
  return InvalidArgument("another preloaded tensor has this name");
}

std::string TensorStore::NewName(char kind) const {
  return absl::StrFormat("%c-%s-%s", kind, epoch_, RandomHex());
}

Status TensorStore::Missing(std::string_view what, std::string_view name,
                            std::string_view causes) const {
  const auto because = [&](const auto&... cause) {
    return NotFound(what, " ", Quote(name), " was not found: ", cause...);
  };
  if (name.size() != kNameLength || name[1] != '-') {
    return because("it is not a name that this server gives out or has preloaded");
  }
  if (name.substr(2, epoch_.size()) != epoch_) {
    return because("the server restarted since it was made, or it was made by another server");
  }
  if (const auto idle_limit = expired_.Find(name)) return because(ExpiredAfter(*idle_limit));
  return because(causes, expired_.has_forgotten() ? ", or it expired long ago" : "");
}

Result<std::shared_ptr<Tensor>> TensorStore::FindLocked(Session& session,
                                                        std::string_view handle) const {
  if (const auto own = session.tensors.find(handle); own != session.tensors.end()) {
    if (session.is_default) own->second->last_use_ = now_();
    return own->second;
  }
  const auto shared = preloaded_.find(handle);
  if (shared != preloaded_.end()) return shared->second;
  return Missing("tensor", handle, "it was released, or belongs to another session");
}

void TensorStore::DropAbandonedUploads(Session& session, Clock::time_point now) {
  const Clock::duration idle_limit = FromSeconds(limits_.upload_idle_seconds);
  std::erase_if(session.unsealed,
                [&](const std::string& handle) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
                  const Tensor& tensor = *session.tensors.at(handle);
                  if (tensor.writes_in_flight_ > 0 || now - tensor.last_write_ <= idle_limit)
                    return false;
                  expired_.Add(handle, idle_limit);
                  session.tensors.erase(handle);
                  return true;
                });
}

}  // namespace kernelserve::engine
