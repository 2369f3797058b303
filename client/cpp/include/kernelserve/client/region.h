// Memory that this process shares with a server on the same host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kernelserve/client/info.h"
#include "kernelserve/status.h"
#include "kernelserve/tensor.h"

namespace kernelserve::client {

namespace internal {
class Registration;
}  // namespace internal

// Copies refer to the same region, and the last one to be destroyed unregisters it. Thread-safe,
// and safe to keep after its Client is gone.
//
// Finish writing a request's inputs before the call, and leave its inputs and outputs alone until
// the call returns. A call that times out or is cancelled waits until the server has let go of
// its outputs. If the server cannot be reached, the error has the reason kOutputUnsafe.
class Region {
 public:
  // For the library. Regions come from Client::AllocateRegion and Register*Region.
  explicit Region(std::shared_ptr<internal::Registration> registration);

  const RegionInfo& info() const;
  // The address of the server that has it.
  const std::string& replica() const;
  // The bytes of an allocated region, valid while any copy lives. Empty for the other kinds,
  // whose memory is the caller's.
  std::span<std::byte> memory() const;

  // Takes it from the server, for every copy. Waits for the requests that were admitted with it.
  Status Unregister() const;

 private:
  friend class internal::Registration;

  std::shared_ptr<internal::Registration> registration_;
};

// A tensor whose bytes start `offset` bytes into a region.
struct RegionTensor {
  Region region;
  TensorSpec spec;
  uint64_t offset = 0;
};

// Room for an output.
struct RegionRange {
  Region region;
  uint64_t offset = 0;
  std::optional<uint64_t> bytes = std::nullopt;  // To the region's end when absent.
};

}  // namespace kernelserve::client
