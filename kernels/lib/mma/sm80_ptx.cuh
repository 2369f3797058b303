// The instructions that NVIDIA's cards have from sm_80 on, for the portable kernels and Hopper's.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/backends/gpu/elements.cuh"

namespace kernelserve::sm80 {

// Shared memory is addressed by 32-bit offsets throughout, which is what the instructions take.
__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Both addresses are multiples of 16. Only the first `bytes` are read, and zeros follow them.
__device__ inline void CopyAsync(uint32_t shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending groups of this thread's copies.
template <int kPending>
__device__ inline void WaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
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

// Right to about 2^-22. It takes and gives subnormals as 0.
__device__ inline float FastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace kernelserve::sm80
