// All of the engine's memory: the budgets that bound it and the pools that it comes from.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "kernels/core/device.h"
#include "server/engine/budget.h"
#include "server/engine/limits.h"
#include "server/engine/memory_pool.h"
#include "server/engine/packed_cache.h"

namespace kernelserve::engine {

struct MemoryUsage {
  int64_t device_bytes = 0;  // Resident tensors, packed weights and running jobs.
  int64_t resident_bytes = 0;
  int64_t packed_bytes = 0;
  int64_t device_pool_bytes = 0;  // Taken from the device, idle blocks included.
  int64_t host_bytes = 0;
  int64_t pinned_pool_bytes = 0;
};

// Device memory is counted twice over. A tensor is *promised* when its request is admitted, which
// tells later requests what will be left for them. Blocks are *reserved* only when a job starts,
// so a long queue holds no device memory.
//
// Safe to call from any thread. Only the Allocate functions and Trim may wait for the device.
class MemoryManager {
 public:
  MemoryManager(const std::shared_ptr<Device>& device, const Limits& limits);

  Result<Reservation> PromiseResident(int64_t block_bytes);
  // What resident tensors leave for a running job.
  int64_t unpromised_bytes() const { return resident_.left(); }

  // Evicts packed weights if that helps.
  Result<Reservation> ReserveDevice(int64_t bytes);
  // Also against the client's share, unless it has no name or holds nothing yet.
  Result<Reservation> ReserveHost(int64_t bytes, const std::string& client);
  void ForgetIdleClients();
  const Budget& host() const { return host_; }

  // Each takes BlockBytes(bytes) out of `reserved`.
  Result<Buffer> AllocateDevice(Reservation& reserved, int64_t bytes);
  Result<Buffer> AllocatePinned(Reservation& reserved, int64_t bytes);

  // Gives long-idle blocks back to the system.
  void Trim();

  PackedCache& packed() { return packed_; }
  MemoryUsage usage() const;

 private:
  Budget resident_;
  Budget device_;
  Budget host_;
  std::mutex clients_mutex_;
  std::map<std::string, Budget> host_by_client_;
  std::shared_ptr<MemoryPool> device_pool_;
  std::shared_ptr<MemoryPool> pinned_pool_;
  PackedCache packed_;
};

}  // namespace kernelserve::engine
