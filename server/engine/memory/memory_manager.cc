#include "server/engine/memory/memory_manager.h"

#include <algorithm>

namespace kernelserve::engine {
namespace {

constexpr auto kIdleBlockLifetime = std::chrono::seconds(60);

// Host memory is shared with everything else on the machine, and is cheap to allocate again.
int64_t IdleDeviceLimit(const DeviceInfo& device, const Limits& limits) {
  constexpr int64_t kOnHost = int64_t{512} << 20;
  return device.backend == Backend::kCpu ? kOnHost : limits.device_bytes;
}

}  // namespace

// The allocators share the device, because a reply's buffer may outlive the engine.
MemoryManager::MemoryManager(const std::shared_ptr<Device>& device, const Limits& limits)
    : resident_(limits.device_bytes),
      device_(limits.device_bytes),
      host_(limits.host_bytes),
      device_pool_(std::make_shared<MemoryPool>(
          [device](int64_t bytes) { return device->Allocate(bytes); }, limits.device_bytes,
          IdleDeviceLimit(device->info(), limits))),
      pinned_pool_(std::make_shared<MemoryPool>(
          [device](int64_t bytes) { return device->AllocatePinned(bytes); }, limits.host_bytes,
          limits.host_bytes / 4)),
      graphs_(limits) {}

Result<Reservation> MemoryManager::PromiseResident(int64_t block_bytes) {
  return resident_.Reserve(block_bytes, "bytes of device memory");
}

Result<Reservation> MemoryManager::ReserveDevice(int64_t bytes) {
  // Graphs go first, since they keep packed weights in use.
  while (device_.left() < bytes) {
    if (!graphs_.EvictOne()) break;
  }
  while (device_.left() < bytes && device_.left() + packed_.bytes() >= bytes) {
    if (!packed_.EvictOne()) break;
  }
  return device_.Reserve(bytes, "bytes of device memory");
}

Result<Reservation> MemoryManager::ReserveHost(int64_t bytes, const std::string& client) {
  Result<Reservation> reserved =
      host_.Reserve(bytes, "bytes of host memory for waiting requests and replies");
  if (!reserved.ok()) {
    return reserved.status().WithRetryAfterMs(bytes > host_.limit() ? 0 : kLeastRetryMs);
  }
  if (client.empty()) return reserved;
  const absl::MutexLock lock(&clients_mutex_);
  Budget& own = host_by_client_.try_emplace(client, host_.limit()).first->second;
  std::optional<Reservation> share;
  if (own.used() == 0 || own.used() + bytes <= ClientShare(host_.limit())) {
    share = own.TryReserve(bytes);
  }
  if (!share) {
    return ResourceExhausted("this needs ", bytes, " bytes of host memory, but this client's ",
                             own.used(), " for requests and unread replies fill its share")
        .WithRetryAfterMs(kLeastRetryMs);
  }
  reserved->Join(*std::move(share));
  return reserved;
}

void MemoryManager::ForgetIdleClients() {
  const absl::MutexLock lock(&clients_mutex_);
  absl::erase_if(host_by_client_, [](const auto& client) { return client.second.used() == 0; });
}

Result<Buffer> MemoryManager::AllocateDevice(Reservation& reserved, int64_t bytes) {
  Result<Buffer> buffer = device_pool_->Allocate(reserved.Split(BlockBytes(bytes)));
  // Another process has taken memory that the budget counted on. The job gets a second try.
  if (!buffer.ok()) graphs_.Trim(Clock::time_point::max());
  return buffer;
}

Result<Buffer> MemoryManager::AllocatePinned(Reservation& reserved, int64_t bytes) {
  return pinned_pool_->Allocate(reserved.Split(BlockBytes(bytes)));
}

void MemoryManager::Trim() {
  const Clock::time_point cutoff = Clock::now() - kIdleBlockLifetime;
  device_pool_->Trim(cutoff);
  pinned_pool_->Trim(cutoff);
}

MemoryUsage MemoryManager::usage() const {
  return {.device_bytes = device_.used(),
          .resident_bytes = resident_.used(),
          .packed_bytes = packed_.bytes(),
          .device_pool_bytes = device_pool_->held_bytes(),
          .host_bytes = host_.used(),
          .pinned_pool_bytes = pinned_pool_->held_bytes(),
          .graphs = graphs_.usage()};
}

}  // namespace kernelserve::engine
