// All of the engine's memory: the budgets that bound it and the pools that it comes from.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <cstdint>
#include <memory>
#include <string>

#include "kernels/core/device.h"
#include "server/engine/common/limits.h"
#include "server/engine/memory/budget.h"
#include "server/engine/memory/graph_cache.h"
#include "server/engine/memory/memory_pool.h"
#include "server/engine/memory/packed_cache.h"

namespace kernelserve::engine {

struct MemoryUsage {
  int64_t device_bytes = 0;  // Resident tensors, packed weights, graphs and running jobs.
  int64_t resident_bytes = 0;
  int64_t packed_bytes = 0;
  int64_t device_pool_bytes = 0;  // Taken from the device, idle blocks included.
  int64_t host_bytes = 0;
  int64_t pinned_pool_bytes = 0;
  GraphUsage graphs;
};

// Device memory has two budgets. A resident tensor counts against the first from its request's
// admission, which tells later requests what will be left for them. Blocks count against the second
// only once their job starts, so a long queue holds no device memory.
//
// Safe to call from any thread. Only the Allocate functions and Trim may wait for the device.
class MemoryManager {
 public:
  MemoryManager(const std::shared_ptr<Device>& device, const Limits& limits);

  Result<Reservation> PromiseResident(int64_t block_bytes);
  // What resident tensors leave for a running job.
  int64_t unpromised_bytes() const { return resident_.left(); }

  // Evicts graphs, and then packed weights, if that helps.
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
  GraphCache& graphs() { return graphs_; }
  MemoryUsage usage() const;

 private:
  Budget resident_;
  Budget device_;
  Budget host_;
  absl::Mutex clients_mutex_;
  absl::flat_hash_map<std::string, Budget> host_by_client_ ABSL_GUARDED_BY(clients_mutex_);
  std::shared_ptr<MemoryPool> device_pool_;
  std::shared_ptr<MemoryPool> pinned_pool_;
  PackedCache packed_;
  GraphCache graphs_;
};

}  // namespace kernelserve::engine
