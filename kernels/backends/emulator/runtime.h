// The part of CUDA's runtime that backends/gpu calls, under the same names less the prefix. Device
// memory is the host's, and work is done by the time that the call which enqueues it returns.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>

#include "kernels/backends/emulator/language.h"

namespace kernelserve::emulator {

// NOLINTBEGIN(readability-identifier-naming): CUDA chooses these names.
enum Error_t : uint8_t { Success, ErrorInvalidValue, ErrorMemoryAllocation, ErrorNotReady };
enum MemcpyKind : uint8_t { MemcpyHostToDevice, MemcpyDeviceToHost, MemcpyDeviceToDevice };
enum Flags : uint8_t {
  HostAllocMapped,
  HostRegisterDefault,
  IpcMemLazyEnablePeerAccess,
  StreamNonBlocking
};

using Stream_t = Model*;
using Event_t = std::chrono::steady_clock::time_point*;

// Holds the address of an allocation, in place of another process's.
struct IpcMemHandle_t {
  void* address;
  std::array<char, 64 - sizeof(void*)> unused;
};
// NOLINTEND(readability-identifier-naming)

const char* GetErrorString(Error_t error);
inline Error_t GetLastError() { return Success; }
Error_t SetDevice(int index);

Error_t MemGetInfo(size_t* free, size_t* total);
Error_t Malloc(void** data, size_t bytes);
Error_t Free(void* data);
inline Error_t HostAlloc(void** data, size_t bytes, Flags /*flags*/) { return Malloc(data, bytes); }
inline Error_t FreeHost(void* data) { return Free(data); }
// These refuse what is registered or open already, as the strictest runtime does.
Error_t HostRegister(void* data, size_t bytes, Flags flags);
Error_t HostUnregister(void* data);
Error_t IpcOpenMemHandle(void** data, IpcMemHandle_t handle, Flags flags);
Error_t IpcCloseMemHandle(void* data);

struct Allocation {
  size_t bytes = 0;
  int device = -1;
};
// The one that starts there, if any.
Allocation AllocationAt(void* data);

Error_t StreamCreateWithFlags(Stream_t* stream, Flags flags);
Error_t StreamDestroy(Stream_t stream);
inline Error_t StreamSynchronize(Stream_t /*stream*/) { return Success; }
inline Error_t StreamWaitEvent(Stream_t /*stream*/, Event_t /*event*/, int /*flags*/) {
  return Success;
}
Error_t MemcpyAsync(void* to, const void* from, size_t bytes, MemcpyKind kind, Stream_t stream);
Error_t MemsetAsync(void* to, int value, size_t bytes, Stream_t stream);

Error_t EventCreate(Event_t* event);
Error_t EventDestroy(Event_t event);
Error_t EventRecord(Event_t event, Stream_t stream);
inline Error_t EventQuery(Event_t /*event*/) { return Success; }
Error_t EventElapsedTime(float* millis, Event_t start, Event_t end);

}  // namespace kernelserve::emulator
