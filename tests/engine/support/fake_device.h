// The CPU device, with faults on demand and a count of what is taken from it.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "kernels/core/device.h"

namespace kernelserve::testing {

// Fresh memory is filled with this, so that unwritten bytes show.
inline constexpr uint8_t kStaleByte = 0xAB;

class FakeDevice final : public Device {
 public:
  FakeDevice();

  const DeviceInfo& info() const override { return info_; }
  Result<int64_t> FreeBytes() override { return info_.memory_bytes; }
  Result<Memory> Allocate(int64_t bytes) override;
  Result<Memory> AllocatePinned(int64_t bytes) override;
  Result<Memory> Pin(void* host, int64_t bytes) override;
  // Takes what Export gives.
  Result<ForeignMemory> OpenIpcHandle(std::string_view handle) override;
  Result<std::unique_ptr<Stream>> CreateStream() override;
  Result<std::unique_ptr<Event>> CreateEvent() override;

  // A handle for the test's own memory, as if another process had allocated it on the device.
  std::string Export(std::span<std::byte> memory);

  // INTERNAL once `faulted` is set, as every call on a GPU is.
  Status Check() const { return faulted ? Internal("illegal memory access") : Status(); }

  std::atomic<bool> faulted = false;
  // Allocate fails beyond this, as if another process held the rest.
  std::atomic<int64_t> capacity_bytes = int64_t{1} << 30;
  std::atomic<bool> has_graphs = true;
  std::atomic<bool> fails_captures = false;

  std::atomic<int> launches = 0;  // Kernels, counted as they are enqueued.
  std::atomic<int> waits = 0;     // Of the host, for an event.
  std::atomic<int64_t> allocated_bytes = 0;
  std::atomic<int64_t> peak_bytes = 0;
  std::atomic<int> creations = 0;    // Of device memory, pinned memory, streams and events.
  std::atomic<int> attachments = 0;  // Pins and IPC handles that are open.
  // Once it is above 0, events read this clock, which only kernels advance.
  std::atomic<int64_t> simulated_micros = 0;

 private:
  Memory Attach(void* data);

  std::vector<std::span<std::byte>> exported_;
  std::unique_ptr<Device> cpu_;
  DeviceInfo info_;
};

}  // namespace kernelserve::testing
