#include "server/engine/memory/memory_pool.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "kernels/core/arith.h"

namespace kernelserve::engine {

int64_t BlockBytes(int64_t bytes) {
  constexpr int64_t kSmallest = 512;
  constexpr int64_t kLargestStep = int64_t{16} << 20;
  if (bytes <= kSmallest) return kSmallest;
  const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  return RoundUp(bytes, std::clamp(octave / 8, kSmallest, kLargestStep));
}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  Recycle();
  block_ = std::move(other.block_);
  pool_ = std::move(other.pool_);
  reservation_ = std::move(other.reservation_);
  return *this;
}

void Buffer::Recycle() {
  if (block_) pool_->PutIdle(std::move(block_), bytes());
}

MemoryPool::MemoryPool(Allocator allocate, int64_t limit, int64_t idle_limit)
    : allocate_(std::move(allocate)), limit_(limit), idle_limit_(idle_limit) {}

Result<Buffer> MemoryPool::Allocate(Reservation reservation) {
  Memory block = TakeIdle(reservation.amount());
  if (!block) {
    KS_ASSIGN_OR_RETURN(block, AllocateFresh(reservation.amount()));
  }
  Buffer buffer;
  buffer.pool_ = shared_from_this();
  buffer.block_ = std::move(block);
  buffer.reservation_ = std::move(reservation);
  return buffer;
}

void MemoryPool::Trim(Clock::time_point cutoff) {
  const absl::MutexLock device_lock(&device_mutex_);
  FreeIdleBeyond(limit_);
  std::vector<Memory> freed;  // Outlives the lock below.
  const absl::MutexLock lock(&mutex_);
  for (auto entry = idle_.begin(); entry != idle_.end();) {
    if (entry->second.since >= cutoff) {
      ++entry;
      continue;
    }
    idle_bytes_ -= entry->first;
    held_bytes_ -= entry->first;
    freed.push_back(std::move(entry->second.block));
    entry = idle_.erase(entry);
  }
}

int64_t MemoryPool::held_bytes() const {
  const absl::MutexLock lock(&mutex_);
  return held_bytes_;
}

// Takes the most recently used block, so that spare ones grow old and are trimmed.
Memory MemoryPool::TakeIdle(int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  const auto [first, end] = idle_.equal_range(bytes);
  if (first == end) return nullptr;
  idle_bytes_ -= bytes;
  return std::move(idle_.extract(std::prev(end)).mapped().block);
}

void MemoryPool::PutIdle(Memory block, int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  idle_.emplace(bytes, IdleBlock{std::move(block), Clock::now()});
  idle_bytes_ += bytes;
}

Result<Memory> MemoryPool::AllocateFresh(int64_t bytes) {
  const absl::MutexLock device_lock(&device_mutex_);
  FreeIdleBeyond(limit_ - bytes);
  Result<Memory> block = allocate_(bytes);
  if (block.status().code() == StatusCode::kResourceExhausted) {
    // Another process may have taken memory that the limit counted on.
    FreeIdleBeyond(0);
    block = allocate_(bytes);
  }
  const absl::MutexLock lock(&mutex_);
  if (block.ok()) held_bytes_ += bytes;
  return block;
}

// Largest first, which takes the fewest calls to the device.
void MemoryPool::FreeIdleBeyond(int64_t held_limit) {
  std::vector<Memory> freed;  // Outlives the lock below.
  const absl::MutexLock lock(&mutex_);
  while (!idle_.empty() && (held_bytes_ > held_limit || idle_bytes_ > idle_limit_)) {
    auto largest = idle_.extract(std::prev(idle_.end()));
    idle_bytes_ -= largest.key();
    held_bytes_ -= largest.key();
    freed.push_back(std::move(largest.mapped().block));
  }
}

}  // namespace kernelserve::engine
