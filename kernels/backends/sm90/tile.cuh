// Tiles in shared memory under the 128-byte swizzle, and moving fragments in and out of them.
//
// A tile is rows of 128 bytes, starting at a multiple of 1024. Within a row the eight 16-byte
// chunks are permuted by the row's low bits, so that eight rows of one column hit all banks.
#pragma once

#include <cstdint>

namespace kernelserve::sm90 {

inline constexpr int kRowBytes = 128;

__host__ __device__ constexpr uint32_t SwizzledOffset(int row, int chunk) {
  return row * kRowBytes + ((chunk ^ (row % 8)) * 16);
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

// Four 8x8 matrices of 16-bit values. Lane l gives the address of row l%8 of matrix l/8, and
// holds in fragment[m] the elements (l/4, 2*(l%4)) and the next of matrix m, or of its transpose.
template <bool kTranspose = false>
__device__ inline void LoadMatrices(uint32_t (&fragment)[4], uint32_t shared) {
#define KS_ISSUE(TRANS)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0,%1,%2,%3}, [%4];"     \
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3]) \
               : "r"(shared)                                                                \
               : "memory")
  if constexpr (kTranspose) {
    KS_ISSUE(".trans");
  } else {
    KS_ISSUE("");
  }
#undef KS_ISSUE
}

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
