// Moving fragments in and out of swizzled tiles in shared memory.
#pragma once

#include <cstdint>

#include "kernels/lib/mma/sm80_ptx.cuh"
#include "kernels/lib/sm90/swizzle.h"

namespace kernelserve::sm90 {

// Unsigned values of kBits, which is 16 or 32.
template <int kBits = 32>
__device__ inline uint32_t LoadSharedWord(uint32_t shared) {
  uint32_t word = 0;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(word) : "r"(shared), "n"(kBits) : "memory");
  return word;
}

// One chunk.
__device__ inline void LoadShared(uint32_t (&words)[4], uint32_t shared) {
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared)
               : "memory");
}

__device__ inline void StoreShared(uint32_t shared, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(shared), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

using sm80::LoadMatrices;

// The inverse of LoadMatrices.
template <bool kTranspose = false>
__device__ inline void StoreMatrices(uint32_t shared, const uint32_t (&fragment)[4]) {
#define KS_ISSUE(TRANS)                                                               \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" TRANS                                  \
               ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared),                      \
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]) \
               : "memory")
  if constexpr (kTranspose) {
    KS_ISSUE(".trans");
  } else {
    KS_ISSUE("");
  }
#undef KS_ISSUE
}

}  // namespace kernelserve::sm90
