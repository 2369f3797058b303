// Memory that a client shares with the server. docs/sharing.md has the rules.
#pragma once

#include <absl/synchronization/mutex.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/core/device.h"
#include "kernels/core/file_descriptor.h"
#include "server/engine/common/limits.h"
#include "server/engine/memory/budget.h"

namespace kernelserve::engine {

class StreamWorker;

struct PosixKey {
  std::string key;
};

struct IpcHandle {
  std::string bytes;
};

struct RegionRequest {
  std::string name;
  std::variant<PosixKey, FileDescriptor, IpcHandle> memory;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

struct RegionInfo {
  std::string name;
  bool on_device = false;
  int64_t offset = 0;
  int64_t bytes = 0;
  std::string key = {};
  bool pinned = false;
};

// Success for a memfd that cannot shrink, which is what makes a mapping of it safe to touch.
Status CheckSealed(const FileDescriptor& file);

// Shared by its session and by the jobs that use it. Offsets count from the region's start.
class Region {
 public:
  // All of this process's own memory, on the host or on the device, for a caller inside it.
  static std::shared_ptr<Region> OfThisProcess(uint64_t id, std::string name, bool on_device);
  // Where an address lies in such a region.
  static uint64_t OffsetOf(uintptr_t address) { return std::max(address, kBase) - kBase; }

  // From the same series as tensors' ids, so that the scheduler orders its users too.
  uint64_t id() const { return id_; }
  const RegionInfo& info() const { return info_; }
  // Equal for regions of one object or allocation.
  const std::string& object() const { return object_; }
  // Null unless kernels can address it.
  std::byte* device_address() const { return info_.on_device ? data_ : nullptr; }

  // The copies are done once the worker's stream is idle.
  Status CopyIn(StreamWorker& worker, std::byte* device, int64_t offset, int64_t bytes) const;
  Status CopyOut(StreamWorker& worker, int64_t offset, const std::byte* device,
                 int64_t bytes) const;

  // It has been unregistered. A job that found it before, but has its turn after, must not use it.
  std::atomic<bool> withdrawn = false;
  Clock::time_point last_use;  // Guarded by the store's mutex.

 private:
  friend class RegionMapper;

  // Nothing is mapped below this, and a null start would mean that kernels cannot address it.
  static constexpr uintptr_t kBase = kAlignment;

  Status CheckSize(int64_t end) const;

  uint64_t id_ = 0;
  RegionInfo info_;
  std::string object_;
  std::vector<Reservation> shares_;
  FileDescriptor file_;  // Only for memory that is not mapped.
  Memory mapping_;
  Memory pin_;  // After the mapping, so that it ends first.
  std::byte* data_ = nullptr;
};

// Opens and closes regions, within the server's limits. Both may wait for the device, so a region
// whose last user has gone is only set aside, until CloseRetired. Must outlive its regions.
class RegionMapper {
 public:
  RegionMapper(Device& device, const Limits& limits);

  Result<std::shared_ptr<Region>> Open(uint64_t id, const RegionRequest& request);
  // When this returns, every region that was retired before the call is closed.
  void CloseRetired();

 private:
  Status Attach(const PosixKey& key, Region& region);
  Status Attach(const FileDescriptor& file, Region& region);
  Status Attach(const IpcHandle& handle, Region& region);

  Device& device_;
  Budget regions_;
  Budget open_files_;
  Budget mapped_bytes_;

  // Held while regions close, so that a second caller waits for them too.
  absl::Mutex closing_mutex_ ABSL_ACQUIRED_BEFORE(retired_mutex_);
  absl::Mutex retired_mutex_;
  std::vector<std::unique_ptr<Region>> retired_ ABSL_GUARDED_BY(retired_mutex_);
};

}  // namespace kernelserve::engine
