// Other processes' device memory, mapped into this one.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "kernels/core/device.h"

namespace kernelserve::gpu {

// Not every runtime lets a process open a handle twice, so all users of a handle share one
// mapping. Safe to call from any thread; must outlive what it returns.
class IpcMappings {
 public:
  explicit IpcMappings(int device) : device_(device) {}

  // INVALID_ARGUMENT for a handle that names nothing, which leaves the device usable.
  Result<ForeignMemory> Open(std::string_view handle);

 private:
  struct Mapping {
    void* data = nullptr;
    int64_t bytes = 0;
    int64_t users = 0;
  };
  using Table = std::map<std::string, Mapping, std::less<>>;

  Result<Mapping> Map(std::string_view handle) const;
  void Release(Table::iterator entry);

  int device_;
  std::mutex mutex_;
  Table table_;
};

}  // namespace kernelserve::gpu
