// Resident tensors, programs and shared regions, and the sessions that own them.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernelserve/tensor.h"
#include "server/engine/common/limits.h"
#include "server/engine/memory/budget.h"
#include "server/engine/memory/memory_manager.h"
#include "server/engine/store/expiry_log.h"
#include "server/engine/store/region.h"
#include "server/engine/store/stored_program.h"
#include "server/engine/store/written_ranges.h"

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
  // It is an output that its caller wanted in the reply, where it did not fit.
  bool undelivered() const { return undelivered_.amount() > 0; }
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
  Reservation undelivered_;
  Buffer memory_;
  bool preloaded_ = false;
  std::atomic<bool> sealed_ = false;
  std::atomic<uint64_t> version_ = 0;

  // Guarded by the store's mutex.
  std::string release_key_;
  WrittenRanges written_;
  int writes_in_flight_ = 0;
  Clock::time_point last_write_;
  Clock::time_point last_use_;
};

// Gives each of them its memory, or else none of them.
Status AllocateTensors(MemoryManager& memory, std::span<const std::shared_ptr<Tensor>> tensors);

// A session does not expire while anyone holds a pointer to it. Only the store looks inside.
class Session;
struct Quota;

// Whom a call comes from, as far as the server can tell.
struct Owner {
  // From a token or a certificate; empty without authentication.
  std::string identity = {};
  // Set for a caller of the Unix socket who showed no token.
  std::optional<uint32_t> unix_user = std::nullopt;

  bool authenticated() const { return !identity.empty() && !unix_user; }
  auto operator<=>(const Owner&) const = default;
};

struct SessionInfo {
  std::string name;
  double idle_seconds = 0;
  int64_t quota_bytes = 0;
};

struct StoreUsage {
  int tensors = 0;
  int sessions = 0;  // Not counting default ones.
  int regions = 0;
  int programs = 0;  // With the models.
};

// Safe to call from any thread. Never touches the device.
class TensorStore {
 public:
  using NowFn = std::function<Clock::time_point()>;

  TensorStore(MemoryManager& memory, const Limits& limits, NowFn now);

  // Differs between any two stores, and is part of every handle and session name.
  const std::string& epoch() const { return epoch_; }

  // A session belongs to the identity that opened it, which is empty without authentication.
  Result<SessionInfo> OpenSession(double idle_seconds, const Owner& owner = {});
  // An empty name stands for the owner's default session. Finding a session counts as using it.
  Result<std::shared_ptr<Session>> FindSession(std::string_view name, const Owner& owner = {});
  Status CloseSession(std::string_view name, const Owner& owner = {});

  // For a tensor, a program or a region.
  uint64_t NewId() { return next_id_++; }

  Status AddRegion(Session& session, const std::shared_ptr<Region>& region);
  Result<std::shared_ptr<Region>> FindRegion(Session& session, std::string_view name);
  std::vector<RegionInfo> ListRegions(Session& session);
  void RemoveRegion(Session& session, Region& region);

  // A tensor that counts against the quotas, but has no memory and cannot be found yet.
  Result<std::shared_ptr<Tensor>> NewTensor(Session& session, const TensorSpec& spec,
                                            bool undelivered = false);
  // A server that is shutting down waits for these to be fetched and released.
  bool has_undelivered() const { return undelivered_.used() > 0; }
  // Makes all of them findable, or none if the session has ended or their key was released.
  Status Publish(Session& session, std::span<const std::shared_ptr<Tensor>> tensors, bool sealed,
                 const std::string& release_key);

  Result<std::shared_ptr<Tensor>> FindSealed(Session& session, std::string_view handle);
  // With no `handles` it lists all of the session's, unless strangers share that session.
  Result<std::vector<TensorInfo>> List(Session& session, std::span<const std::string> handles);
  std::vector<TensorInfo> ListPreloaded() const;
  // Releases every known handle, and reports the first unknown one.
  Status Release(Session& session, std::span<const std::string> handles);
  // Releases what was published under these keys, and refuses those still to come.
  void ReleaseByKeys(Session& session, std::span<const std::string> keys);

  // Checks a chunk, and keeps the tensor from being sealed or reclaimed until EndWrite.
  Result<std::shared_ptr<Tensor>> BeginWrite(Session& session, std::string_view handle,
                                             uint64_t offset, int64_t bytes);
  // `written` is empty for a chunk that did not reach the device.
  Status EndWrite(Tensor& tensor, ByteRange written);
  Result<TensorInfo> Seal(Session& session, std::string_view handle);

  // Counts a program's host memory against the server's budget for programs, and the session's.
  Result<Reservation> ReserveForProgram(Session& session, int64_t host_bytes);
  // Counts a graph's device memory against the session's quota.
  static std::optional<Reservation> ReserveQuota(Session& session, int64_t bytes);
  Result<ProgramInfo> PublishProgram(Session& session,
                                     const std::shared_ptr<StoredProgram>& program,
                                     const std::string& release_key);
  Result<std::shared_ptr<const StoredProgram>> FindProgram(Session& session,
                                                           std::string_view handle);
  // As List and Release, for programs. A model's name may stand for a handle in the first.
  Result<std::vector<ProgramInfo>> ListPrograms(Session& session,
                                                std::span<const std::string> handles);
  Status ReleasePrograms(Session& session, std::span<const std::string> handles);
  // From now on every session finds the staging session's program by `name`.
  Result<ProgramInfo> AdoptModel(Session& staging, const std::string& handle,
                                 const std::string& name);
  // Sorted by name.
  std::vector<ProgramInfo> ListModels() const;

  // A session to upload in before Preload. It has no name and no quota, and never expires.
  std::shared_ptr<Session> NewStagingSession() const;
  // Takes a sealed tensor that no job uses out of its session. From then on every session finds it,
  // read-only, with `name` as its handle.
  Status Preload(Session& staging, std::string_view handle, const std::string& name);
  // Takes a name for a tensor that could not be loaded. Using it is an error that says `why`.
  Status PreloadUnusable(const std::string& name, std::string_view why);

  // Ends idle sessions, and releases abandoned uploads. A default session may have many callers, so
  // each of its tensors, programs and regions also expires by its own idle time.
  void Expire();

  StoreUsage usage() const;

 private:
  std::string NewName(char kind) const;

  Status Missing(std::string_view what, std::string_view name, std::string_view causes) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status MissingProgram(std::string_view handle) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status AddPreloaded(const std::string& name, Result<std::shared_ptr<Tensor>> tensor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Result<std::shared_ptr<Tensor>> FindLocked(Session& session, std::string_view handle) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Result<std::shared_ptr<Session>> FindSessionLocked(std::string_view name, const Owner& owner)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Session> NewSession(const Owner& owner, double idle_seconds)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<const Session*> AllSessions() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsSharedByAnother(const Owner& owner, std::string_view object) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool ExpireIfIdle(const std::shared_ptr<Session>& session, Clock::time_point now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropIdleContents(Session& session, Clock::time_point now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropAbandonedUploads(Session& session, Clock::time_point now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  MemoryManager& memory_;
  const Limits limits_;
  const NowFn now_;
  const std::string epoch_;
  std::atomic<uint64_t> next_id_ = 1;
  Budget undelivered_{INT64_MAX};
  Budget program_bytes_{limits_.host_bytes};

  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Session>, std::less<>> sessions_ ABSL_GUARDED_BY(mutex_);
  std::map<Owner, std::shared_ptr<Session>> default_sessions_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::weak_ptr<Quota>> quotas_by_identity_
      ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Result<std::shared_ptr<Tensor>>, std::less<>> preloaded_
      ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<const StoredProgram>, std::less<>> models_
      ABSL_GUARDED_BY(mutex_);
  ExpiryLog expired_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelserve::engine
