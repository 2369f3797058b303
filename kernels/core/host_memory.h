// Allocating tensors in the host's memory.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdlib>

#include "kernels/core/device.h"

namespace kernelserve {

// Null when there is not enough. `alignment` is a power of two, and at most a page.
inline Memory AllocateHostMemory(size_t bytes, size_t alignment = kAlignment) {
  constexpr size_t kMappedBytes = size_t{32} << 20;
  if (bytes < kMappedBytes) {
    return {std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment), std::free};
  }
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  // Faulting in small pages is slower than the network.
  madvise(data, bytes, MADV_HUGEPAGE);
  return {data, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

}  // namespace kernelserve
