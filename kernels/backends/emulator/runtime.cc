#include "kernels/backends/emulator/runtime.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "kernels/core/arith.h"

namespace kernelserve::emulator {
namespace {

using Clock = std::chrono::steady_clock;

std::mutex mutex;
std::map<std::thread::id, int> current_device;  // Not thread_local: see shared_memory.h.
std::map<void*, Allocation> allocations;
std::set<void*> registered;
std::set<void*> opened;

Error_t Require(bool condition) { return condition ? Success : ErrorInvalidValue; }

}  // namespace

const char* GetErrorString(Error_t error) {
  return error == ErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

Error_t SetDevice(int index) {
  const std::scoped_lock lock(mutex);
  current_device[std::this_thread::get_id()] = index;
  return Success;
}

Error_t MemGetInfo(size_t* free, size_t* total) {
  *total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
  *free = *total;
  const std::scoped_lock lock(mutex);
  for (const auto& [data, held] : allocations) *free -= std::min(*free, held.bytes);
  return Success;
}

Error_t Malloc(void** data, size_t bytes) {
  *data = std::aligned_alloc(kAlignment, RoundUp(bytes, kAlignment));
  if (*data == nullptr) return ErrorMemoryAllocation;
  const std::scoped_lock lock(mutex);
  allocations[*data] = {bytes, current_device[std::this_thread::get_id()]};
  return Success;
}

Error_t Free(void* data) {
  const std::scoped_lock lock(mutex);
  if (allocations.erase(data) == 0) return ErrorInvalidValue;
  std::free(data);
  return Success;
}

Error_t HostRegister(void* data, size_t bytes, Flags /*flags*/) {
  const std::scoped_lock lock(mutex);
  return Require(bytes > 0 && registered.insert(data).second);
}

Error_t HostUnregister(void* data) {
  const std::scoped_lock lock(mutex);
  return Require(registered.erase(data) > 0);
}

Error_t IpcOpenMemHandle(void** data, IpcMemHandle_t handle, Flags /*flags*/) {
  const std::scoped_lock lock(mutex);
  *data = handle.address;
  return Require(allocations.contains(*data) && opened.insert(*data).second);
}

Error_t IpcCloseMemHandle(void* data) {
  const std::scoped_lock lock(mutex);
  return Require(opened.erase(data) > 0);
}

Allocation AllocationAt(void* data) {
  const std::scoped_lock lock(mutex);
  const auto found = allocations.find(data);
  return found != allocations.end() ? found->second : Allocation();
}

Error_t StreamCreateWithFlags(Stream_t* stream, Flags /*flags*/) {
  const std::scoped_lock lock(mutex);
  *stream = new Model(kModels.at(current_device[std::this_thread::get_id()]));
  return Success;
}

Error_t StreamDestroy(Stream_t stream) {
  delete stream;
  return Success;
}

Error_t MemcpyAsync(void* to, const void* from, size_t bytes, MemcpyKind /*kind*/,
                    Stream_t /*stream*/) {
  std::memcpy(to, from, bytes);
  return Success;
}

Error_t MemsetAsync(void* to, int value, size_t bytes, Stream_t /*stream*/) {
  std::memset(to, value, bytes);
  return Success;
}

Error_t EventCreate(Event_t* event) {
  *event = new Clock::time_point();
  return Success;
}

Error_t EventDestroy(Event_t event) {
  delete event;
  return Success;
}

Error_t EventRecord(Event_t event, Stream_t /*stream*/) {
  *event = Clock::now();
  return Success;
}

Error_t EventElapsedTime(float* millis, Event_t start, Event_t end) {
  *millis = std::chrono::duration<float, std::milli>(*end - *start).count();
  return Success;
}

}  // namespace kernelserve::emulator
