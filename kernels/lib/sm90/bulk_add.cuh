// Asynchronous atomic sums from shared into global memory, issued by one thread.
#pragma once

#include <cstdint>

namespace kernelserve::sm90 {

// Addresses and size are multiples of 16. It is committed and awaited as a TmaStore is.
__device__ inline void BulkAdd(float* global, uint32_t shared, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(shared), "r"(bytes)
      : "memory");
}

}  // namespace kernelserve::sm90
