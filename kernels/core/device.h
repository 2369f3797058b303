// The interface behind which CPUs, GPUs and the tests' fake device look alike.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "kernels/core/random.h"
#include "kernelserve/dtype.h"
#include "kernelserve/status.h"

namespace kernelserve {

enum class Backend : uint8_t { kCpu, kCuda, kHip, kEmulator };

constexpr std::string_view BackendName(Backend backend) {
  if (backend == Backend::kCpu) return "cpu";
  if (backend == Backend::kEmulator) return "emulator";
  return backend == Backend::kCuda ? "cuda" : "hip";
}

// Every allocation, and every pointer that a kernel is given, is aligned to this.
inline constexpr int64_t kAlignment = 256;

struct DeviceInfo {
  Backend backend = Backend::kCpu;
  std::string id;      // "cpu" or "cuda:0".
  std::string name;    // "NVIDIA H100 80GB HBM3".
  std::string arch;    // "x86_64", "sm_90" or "gfx942".
  std::string uuid;    // "GPU-..." as nvidia-smi prints it; empty for the CPU.
  int processors = 1;  // Multiprocessors, or CPU threads.
  int64_t memory_bytes = 0;
  int64_t cache_bytes = 0;          // The last-level cache.
  int64_t shared_memory_bytes = 0;  // The most that one block can have.

  // Rough peaks, for time estimates only.
  double f32_flops_per_second = 0;
  double bytes_per_second = 0;
};

// Device or pinned memory, freed when the pointer dies. Nothing may still be using it then, and
// the device must outlive it.
using Memory = std::unique_ptr<void, std::function<void(void*)>>;

// Device memory of another process, mapped until `memory` dies.
struct ForeignMemory {
  Memory memory;
  int64_t bytes = 0;
};

// A point in a stream. One that was never recorded counts as done. After a device fault, every
// call here and on Stream returns INTERNAL.
class Event {
 public:
  virtual ~Event() = default;

  virtual Result<bool> Done() = 0;
  virtual Status Wait() = 0;
  // Both events must be done, and made by one device.
  virtual Result<double> MicrosSince(const Event& start) = 0;
};

class Stream;

// Work that was recorded once, with its addresses, and is replayed for the cost of one launch.
class Graph {
 public:
  virtual ~Graph() = default;

  // On any stream of the device that recorded it.
  virtual Status Launch(Stream& stream) = 0;
};

// Each end is device or pinned memory. Without `from`, it writes zeros.
struct SmallCopy {
  void* to = nullptr;
  const void* from = nullptr;
  int64_t bytes = 0;
};

// An ordered queue of work. Every call but Synchronize only enqueues, so its buffers must stay
// alive until a later event is done. Safe to call from any thread.
class Stream {
 public:
  virtual ~Stream() = default;

  // Asynchronous for pinned host memory. Other host memory works, but may block.
  virtual Status CopyToDevice(void* device, const void* host, int64_t bytes) = 0;
  virtual Status CopyToHost(void* host, const void* device, int64_t bytes) = 0;
  virtual Status CopyOnDevice(void* to, const void* from, int64_t bytes) = 0;
  virtual Status FillBytes(void* device, uint8_t value, int64_t bytes) = 0;
  virtual Status FillRandom(void* device, DType dtype, int64_t elements,
                            const RandomFill& fill) = 0;

  // Copies that do not overlap. A GPU does many in one launch, which starts sooner than its copy
  // engines do.
  virtual Status CopySmall(std::span<const SmallCopy> copies) {
    for (const auto& [to, from, bytes] : copies) {
      KS_RETURN_IF_ERROR(from != nullptr ? CopyOnDevice(to, from, bytes) : FillBytes(to, 0, bytes));
    }
    return {};
  }

  // Records what `enqueue` puts on this stream, without running it. Null on a device that has no
  // graphs, which does not call `enqueue`.
  virtual Result<std::unique_ptr<Graph>> Capture(const std::function<Status()>& /*enqueue*/) {
    return std::unique_ptr<Graph>();
  }

  virtual Status Record(Event& event) = 0;
  // Later work here waits for the event's latest recording, as of this call.
  virtual Status WaitFor(Event& event) = 0;
  virtual Status Synchronize() = 0;

  // The cudaStream_t or hipStream_t of a GPU stream; the CpuStream of a host stream.
  virtual void* native() = 0;

  // For profiles: while it is set, back ends call it after they enqueue each launch. Only a
  // thread that has the stream to itself may set it.
  std::function<Status(std::string_view name)> on_launch;
};

// Safe to call from any thread.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual Result<int64_t> FreeBytes() = 0;

  // Uninitialised, and never null, even for 0 bytes. Slow, and freeing may wait for the whole
  // device, so pool it. RESOURCE_EXHAUSTED leaves the device usable.
  virtual Result<Memory> Allocate(int64_t bytes) = 0;
  // Host memory that the device copies at full speed and that kernels can address.
  virtual Result<Memory> AllocatePinned(int64_t bytes) = 0;

  // Makes the caller's pages as fast to copy as pinned ones, until the result dies.
  virtual Result<Memory> Pin(void* host, int64_t /*bytes*/) {
    return Memory(host, [](void*) {});
  }
  // Maps the allocation that a cudaIpcMemHandle_t names.
  virtual Result<ForeignMemory> OpenIpcHandle(std::string_view /*handle*/) {
    return FailedPrecondition("this server computes on ", info().id,
                              ", which cannot map another process's device memory");
  }

  virtual Result<std::unique_ptr<Stream>> CreateStream() = 0;
  virtual Result<std::unique_ptr<Event>> CreateEvent() = 0;
};

}  // namespace kernelserve
