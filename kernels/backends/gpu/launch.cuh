// Launching kernels so that a failure is never silent.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "kernels/backends/gpu/pdl.cuh"
#include "kernels/backends/gpu/runtime.h"
#include "kernels/core/kernel.h"

namespace kernelserve::gpu {

// Grids are one-dimensional: the other dimensions stop at 65,535.
struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;  // Dynamic; may pass 48 KB where the device allows.
  int cluster = 1;       // Blocks per cluster (sm_90).
  // Programmatic dependent launch (sm_90): the kernel may start while the one before it drains. It
  // must call PdlWait before it touches global memory.
  bool pdl = false;
};

Status LaunchUntyped(const void* kernel, const Grid& grid, Stream* stream, void** arguments);

// An empty grid launches nothing.
template <typename... Params>
Status Launch(void (*kernel)(Params...), const Grid& grid, Stream* stream,
              std::type_identity_t<Params>... params) {
#ifdef KS_EMULATOR
  emulator::ThreadBody body = [&] { kernel(params...); };
  void* arguments[] = {&body};
#else
  void* arguments[] = {&params...};
#endif
  return LaunchUntyped(reinterpret_cast<const void*>(kernel), grid, stream, arguments);
}

// A grid for a kernel that strides over `items`, with GlobalThread and GridThreads.
inline Grid StridingGrid(int64_t items, int threads = 256) {
  constexpr int64_t kMaxBlocks = int64_t{1} << 20;
  return {.blocks = std::min(CeilDiv(items, threads), kMaxBlocks), .threads = threads};
}

__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__device__ inline int64_t GridThreads() { return int64_t{gridDim.x} * blockDim.x; }

// The block's Grid::shared_bytes, aligned to 128.
template <typename T>
__device__ inline T* DynamicShared() {
#ifdef KS_EMULATOR
  return static_cast<T*>(emulator::DynamicShared());
#else
  extern __shared__ __attribute__((aligned(128))) char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
#endif
}

// Keeps the first report. The word may be in host memory, so report from few threads.
__device__ inline void ReportError(ErrorWord* word, uint32_t code, int64_t position,
                                   int64_t value) {
  if (atomicCAS(&word->code, 0U, code) == 0) {
    word->position = position;
    word->value = value;
  }
}

}  // namespace kernelserve::gpu
