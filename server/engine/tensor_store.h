// Resident tensors and shared regions, and the sessions that own them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernelserve/tensor.h"
#include "server/engine/budget.h"
#include "server/engine/coverage.h"
#include "server/engine/limits.h"
#include "server/engine/memory_manager.h"
#include "server/engine/region.h"

namespace kernelserve::engine {

struct TensorInfo {
  std::string handle;
  TensorSpec spec;
  bool sealed = false;
  uint64_t version = 0;
};

// Shared by its session and by the jobs that use it, so a release never pulls memory from under
// a job.
class Tensor {
 public:
  Tensor(uint64_t id, std::string handle, const TensorSpec& spec, PackedCache& packed);
  ~Tensor() { packed_.Forget(id_); }

  uint64_t id() const { return id_; }
  const TensorSpec& spec() const { return spec_; }
  std::byte* data() const { return memory_.data(); }
  uint64_t version() const { return version_; }
  // Shared by every session, so nothing may change it.
  bool preloaded() const { return preloaded_; }
  TensorInfo info() const { return {handle_, spec_, sealed_, version_}; }

  // For the job that makes the tensor, before it is published.
  void set_memory(Buffer memory) { memory_ = std::move(memory); }
  // For a job whose turn it is to change the tensor.
  void MarkChanged();

 private:
  friend class TensorStore;

  const uint64_t id_;
  std::string handle_;
  const TensorSpec spec_;
  PackedCache& packed_;
  Reservation promise_;
  Reservation quota_bytes_;
  Reservation quota_slot_;
  Buffer memory_;
  bool preloaded_ = false;
  std::atomic<bool> sealed_ = false;
  std::atomic<uint64_t> version_ = 0;

  // Guarded by the store's mutex.
  Coverage written_;
  int writes_in_flight_ = 0;
  Clock::time_point last_write_;
};

// Whoever holds one keeps it from expiring. Only the store looks inside.
class Session;
struct Quota;

struct SessionInfo {
  std::string name;
  double idle_seconds = 0;
  int64_t quota_bytes = 0;
};

struct StoreUsage {
  int tensors = 0;
  int sessions = 0;  // Not counting default ones.
  int regions = 0;
};

// Safe to call from any thread. Never touches the device.
class TensorStore {
 public:
  using NowFn = std::function<Clock::time_point()>;

  TensorStore(MemoryManager& memory, const Limits& limits, NowFn now);

  // Differs between any two stores, and is part of every handle and session name.
  const std::string& epoch() const { return epoch_; }

  // A session belongs to the identity that opened it, which is empty without authentication.
  Result<SessionInfo> OpenSession(double idle_seconds, std::string_view identity = {});
  // The identity's default session for an empty name. Counts as use.
  Result<std::shared_ptr<Session>> FindSession(std::string_view name,
                                               std::string_view identity = {});
  Status CloseSession(std::string_view name, std::string_view identity = {});

  // For a tensor or a region.
  uint64_t NewId() { return next_id_++; }

  Status AddRegion(Session& session, const std::shared_ptr<Region>& region);
  Result<std::shared_ptr<Region>> FindRegion(Session& session, std::string_view name);
  std::vector<RegionInfo> ListRegions(Session& session);
  void RemoveRegion(Session& session, Region& region);

  // A tensor that counts against the quotas, but has no memory and cannot be found yet.
  Result<std::shared_ptr<Tensor>> NewTensor(Session& session, const TensorSpec& spec);
  // Makes all of them findable, or none if the session has ended.
  Status Publish(Session& session, std::span<const std::shared_ptr<Tensor>> tensors, bool sealed);

  Result<std::shared_ptr<Tensor>> FindSealed(Session& session, std::string_view handle);
  // All of the session's when `handles` is empty.
  Result<std::vector<TensorInfo>> List(Session& session, std::span<const std::string> handles);
  // Releases every known handle, and reports the first unknown one.
  Status Release(Session& session, std::span<const std::string> handles);

  // Checks a chunk, and keeps the tensor from being sealed or reclaimed until EndWrite.
  Result<std::shared_ptr<Tensor>> BeginWrite(Session& session, std::string_view handle,
                                             uint64_t offset, int64_t bytes);
  // `written` is empty for a chunk that did not reach the device.
  Status EndWrite(Tensor& tensor, ByteRange written);
  Result<TensorInfo> Seal(Session& session, std::string_view handle);

  // A session to upload in before Preload. It has no name and no quota, and never expires.
  std::shared_ptr<Session> NewStagingSession() const;
  // Takes a sealed tensor that no job uses out of its session. From then on every session finds it,
  // read-only, with `name` as its handle.
  Status Preload(Session& staging, std::string_view handle, const std::string& name);

  // Ends idle sessions, default ones included, and releases abandoned uploads.
  void Expire();

  StoreUsage usage() const;

 private:
  using Sessions = std::map<std::string, std::shared_ptr<Session>, std::less<>>;

  std::string NewName(char kind) const;
  Status Missing(std::string_view what, std::string_view name, std::string_view reasons) const;

  // These need the mutex.
  Result<std::shared_ptr<Tensor>> FindLocked(Session& session, std::string_view handle) const;
  Result<std::shared_ptr<Session>> FindSessionLocked(std::string_view name,
                                                     std::string_view identity);
  std::shared_ptr<Session> NewSession(std::string_view identity, double idle_seconds);
  bool IsSharedByAnother(std::string_view identity, std::string_view object) const;
  void DropAbandonedUploads(Session& session, Clock::time_point now) const;

  MemoryManager& memory_;
  const Limits limits_;
  const NowFn now_;
  const std::string epoch_;
  std::atomic<uint64_t> next_id_ = 1;

  mutable std::mutex mutex_;
  Sessions sessions_;          // By name.
  Sessions default_sessions_;  // By identity.
  std::map<std::string, std::weak_ptr<Quota>> quotas_;
  std::map<std::string, std::shared_ptr<Tensor>, std::less<>> preloaded_;
};

}  // namespace kernelserve::engine
