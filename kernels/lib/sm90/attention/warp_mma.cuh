// A warp-level product of sixteen rows, for work that has too few rows for wgmma's 64.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/elements.cuh"

namespace kernelserve::attention {

// accum[16x8] += a[16x16] * b[16x8]. Lane l holds columns 2*(l%4) and the next of `accum`: those of
// row l/4, then those of row l/4 + 8.
template <typename T>
__device__ inline void WarpMma(float (&accum)[4], const uint32_t (&a)[4], uint32_t b0,
                               uint32_t b1) {
#define KS_ISSUE(TYPE)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE           \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"     \
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, gpu::Half>) {
    KS_ISSUE("f16");
  } else {
    KS_ISSUE("bf16");
  }
#undef KS_ISSUE
}

}  // namespace kernelserve::attention
