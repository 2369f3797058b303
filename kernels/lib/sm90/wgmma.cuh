// Warpgroup matrix products: D[64,N] += A[64,16] * B[N,16]^T on f16 or bf16, summed in f32.
// With T = float they take 8 values of k as TF32, from K-major tiles, and ignore the 13 low bits.
//
// Thread t of the warpgroup holds rows r = 16*(t/32) + (t%32)/4 and r+8, and of every eight
// columns the pair at c = 2*(t%4): d[4j], d[4j+1] are (r, 8j+c), (r, 8j+c+1), and d[4j+2],
// d[4j+3] are the same in row r+8. An A fragment is such an accumulator of 16 columns, packed in
// pairs, so one product's result can feed the next without leaving the registers.
//
// The sequence is: MmaFence, some Mma, MmaCommit, other work, MmaWait, KeepInRegisters.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/tile.cuh"
#include "kernels/lib/sm90/wgmma_shapes.cuh"

namespace kernelserve::sm90 {

// Which index of an operand is contiguous in its swizzled tile (see swizzle.h).
enum class Major : uint8_t {
  kK,   // A row of the tile is 64 values of k, for one m or n.
  kMN,  // A row of the tile is 64 values of m or n, for one k.
};

// Where an operand lies in shared memory. With kRow = 64, rows and the swizzle are half as wide.
template <Major kMajor, int kRow = kRowBytes>
class Operand {
 public:
  // An MN-major operand wider than 64 goes on in further tiles, `tile_stride` bytes apart.
  __device__ explicit Operand(uint32_t shared, uint32_t tile_stride = 16)
      : low_((shared & 0x3ffff) >> 4 | (tile_stride >> 4) << 16) {}

  __device__ Operand Offset(uint32_t bytes) const {
    Operand moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  // Moves the first tile by `count` times `bytes`, and leaves the second where it is.
  __device__ Operand TowardNextTile(uint32_t count, uint32_t bytes) const {
    Operand moved = *this;
    moved.low_ += count * ((bytes >> 4) - (bytes >> 4 << 16));
    return moved;
  }

  // The step-th run of 16 values of k; a K-major tile has four.
  __device__ Operand KStep(int step) const {
    return Offset(step * (kMajor == Major::kK ? 32 : 16 * kRow));
  }

  __device__ uint64_t descriptor() const {
    constexpr uint64_t kSwizzle = uint64_t{kRow == kRowBytes ? 1 : 2} << 62;
    constexpr uint64_t kEightRowStride = uint64_t{8 * kRow >> 4} << 32;
    return kSwizzle | kEightRowStride | low_;
  }

 private:
  uint32_t low_;
};

using KMajor = Operand<Major::kK>;
using MNMajor = Operand<Major::kMN>;

// N is 8, 40 or a multiple of 16 up to 256, and follows from the size of `d`.
template <typename T, int kCount, Major kA, Major kB>
__device__ inline void Mma(float (&d)[kCount], Operand<kA> a, Operand<kB> b, bool accumulate) {
  WgmmaShape<2 * kCount>::template FromShared<T, kA == Major::kMN, kB == Major::kMN>(
      d, a.descriptor(), b.descriptor(), accumulate);
}

// `a` must not change until the product has been waited for.
template <typename T, int kCount, Major kB, int kRow>
__device__ inline void Mma(float (&d)[kCount], const uint32_t (&a)[4], Operand<kB, kRow> b,
                           bool accumulate) {
  WgmmaShape<2 * kCount>::template FromRegisters<T, kB == Major::kMN>(d, a, b.descriptor(),
                                                                      accumulate);
}

// Orders earlier register writes before the products that follow.
__device__ inline void MmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void MmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until all but the latest kPending committed groups are done.
template <int kPending = 0>
__device__ inline void MmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that products are asynchronous. This stops it from moving reads or
// writes of their registers across the fence or the wait that this call stands beside.
template <int kCount>
__device__ inline void KeepInRegisters(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
__device__ inline void KeepInRegisters(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Columns 16*step to 16*step+15 of an accumulator as an A fragment, which is also the order
// that StoreMatrices takes: lane l addresses row l%16, chunk l/16.
template <typename T, int kCount>
__device__ inline void PackFragment(uint32_t (&fragment)[4], const float (&d)[kCount], int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    fragment[i] = gpu::Pack2<T>(d[8 * step + 2 * i], d[8 * step + 2 * i + 1]);
}

}  // namespace kernelserve::sm90
