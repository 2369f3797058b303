// Keeps freed blocks for reuse: allocating on a GPU is slow, freeing waits for the whole device,
// and pinning takes half a second per GiB.
#pragma once

#include <absl/synchronization/mutex.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "kernels/core/device.h"
#include "server/engine/common/limits.h"
#include "server/engine/memory/budget.h"

namespace kernelserve::engine {

// What a request for `bytes` occupies. Sizes come in classes, so that blocks can be reused; at
// most an eighth, and at most 16 MiB, is wasted beyond the smallest block.
int64_t BlockBytes(int64_t bytes);

class MemoryPool;

// A block and its share of a budget. Destroying it never touches the device, so any thread may,
// once no stream uses the block. It starts with whatever its last user left.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&&) noexcept = default;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer() { Recycle(); }

  std::byte* data() const { return static_cast<std::byte*>(block_.get()); }
  int64_t bytes() const { return reservation_.amount(); }

 private:
  friend class MemoryPool;
  void Recycle();

  std::shared_ptr<MemoryPool> pool_;
  Memory block_;
  Reservation reservation_;
};

// Lives in a shared_ptr. Safe to call from any thread.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  using Allocator = std::function<Result<Memory>(int64_t bytes)>;

  // Idle blocks are freed to keep all blocks within `limit`, and themselves within `idle_limit`.
  MemoryPool(Allocator allocate, int64_t limit, int64_t idle_limit);

  // The reservation's amount must come from BlockBytes. May wait for the device.
  Result<Buffer> Allocate(Reservation reservation);

  // Frees the blocks that have been idle since before `cutoff`. May wait for the device.
  void Trim(Clock::time_point cutoff);

  // In use and idle together.
  int64_t held_bytes() const;

 private:
  friend class Buffer;

  struct IdleBlock {
    Memory block;
    Clock::time_point since;
  };

  Memory TakeIdle(int64_t bytes);
  void PutIdle(Memory block, int64_t bytes);
  Result<Memory> AllocateFresh(int64_t bytes);
  void FreeIdleBeyond(int64_t held_limit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(device_mutex_);

  const Allocator allocate_;
  const int64_t limit_;
  const int64_t idle_limit_;

  // Held while blocks are made or freed, so that the limit holds.
  absl::Mutex device_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  mutable absl::Mutex mutex_;
  std::multimap<int64_t, IdleBlock> idle_ ABSL_GUARDED_BY(mutex_);
  int64_t idle_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t held_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kernelserve::engine
