// Tiles of 16-bit values in shared memory, and the 16 x 16 blocks in registers that the matrix
// units multiply.
//
// Kernels are templates over an instruction set, Sm80 or Mfma. In both, a lane holds four values
// of each of Isa::kRows rows of a block, as two pairs of neighbours, and accumulators lie just as
// operands do. So the accumulators of one GEMM can be an operand of the next without leaving their
// registers. An instruction set has
//   kLanes, kRows, Row(r), Column(c)     the wave's width, and what this lane holds
//   Load<side, across>(tile, line, l)    an operand, from a tile of [line][l], or of [l][line]
//   Multiply<T>(accum, a, b)             accum[i][j] += the sum over l of a[i][l] * b[j][l]
//   ReduceRow(value, combine)            over the lanes that share a row
//   Any(vote), SyncWave()                a vote, and a barrier, for one wave
//   Copy, Commit(), Wait<groups>()       16 bytes on their way to shared memory; see TileCopy
#pragma once

#include <cstdint>
#include <numeric>

#include "kernels/backends/gpu/elements.cuh"

namespace kernelserve::mma {

inline constexpr int kBlock = 16;
inline constexpr int kChunk = 8;  // The values in 16 bytes.

enum class Side : uint8_t { kA, kB };

template <int kRows>
struct OperandFragment {
  uint32_t pairs[kRows][2];
};

template <int kRows>
struct AccumulatorFragment {
  float values[kRows][4];

  template <typename T>
  __device__ __forceinline__ OperandFragment<kRows> Rounded() const {
    OperandFragment<kRows> operand;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      operand.pairs[r][0] = gpu::Pack2<T>(values[r][0], values[r][1]);
      operand.pairs[r][1] = gpu::Pack2<T>(values[r][2], values[r][3]);
    }
    return operand;
  }
};

// Each row's chunks are permuted, so that one chunk of eight rows covers all the banks.
template <int kRowsIn, int kColumnsIn>
class alignas(128) Tile {
 public:
  static constexpr int kRows = kRowsIn;
  static constexpr int kColumns = kColumnsIn;
  static constexpr int kChunks = kColumns / kChunk;

  __device__ __forceinline__ uint4* At(unsigned row, unsigned chunk) {
    return chunks_ + (row * kChunks + (chunk ^ Swizzle(row)));
  }

  // Chunk 0 or 1 of one row of the block at (top, left). In this form, all blocks' addresses are
  // constants away from a few registers.
  __device__ __forceinline__ const char* InBlock(unsigned top, unsigned left, unsigned row,
                                                 unsigned chunk) const {
    const unsigned first = left / kChunk;
    const unsigned own = (row * kChunks + (chunk ^ Swizzle(row))) * 16;
    return reinterpret_cast<const char*>(chunks_) + (own ^ (first % kPeriod * 16)) +
           (top * kChunks + first / kPeriod * kPeriod) * 16;
  }

 private:
  static constexpr unsigned kPeriod = kChunks < 8 ? kChunks : 8;
  static_assert(kRows % kBlock == 0 && (kChunks == 4 || kChunks % 8 == 0));

  __device__ __forceinline__ static unsigned Swizzle(unsigned row) {
    return row / (8 / kPeriod) % kPeriod;
  }

  uint4 chunks_[kRows * kChunks];
};

// Puts a wave's block at (top, left) in a tile.
template <typename Isa, typename Target>
__device__ __forceinline__ void StoreBlock(const typename Isa::Fragment& block, Target& tile,
                                           unsigned top, unsigned left) {
#pragma unroll
  for (int n = 0; n < 2 * Isa::kRows; ++n) {
    const unsigned column = left + Isa::Column(n % 2 * 2);
    auto* chunk = reinterpret_cast<uint32_t*>(tile.At(top + Isa::Row(n / 2), column / kChunk));
    chunk[column % kChunk / 2] = block.pairs[n / 2][n % 2];
  }
}

// Where a chunk comes from. One that is not present is not read, and becomes zeros.
struct Source {
  const void* at;
  bool present;
};

// A thread's share of filling a tile: one column of chunks, in every kStep-th row. Other threads
// may read the tile after Start, Isa::Commit, Finish, an Isa::Wait that covers it, and a barrier.
// Work between Start and Finish hides the loads.
template <typename Isa, typename Target, int kThreads>
class TileCopy {
 public:
  static constexpr int kStep = kThreads / Target::kChunks;
  static constexpr int kCount = Target::kRows / kStep;
  static_assert(kThreads % Target::kChunks == 0 && Target::kRows % kStep == 0);

  __device__ __forceinline__ static int Row(int i) {
    return static_cast<int>(threadIdx.x / Target::kChunks) + i * kStep;
  }
  __device__ __forceinline__ static int Column() { return threadIdx.x % Target::kChunks * kChunk; }

  __device__ __forceinline__ static uint4* Place(Target& tile, int i) {
    // The swizzle repeats every eight rows.
    constexpr int kRepeat = 8 / std::gcd(kStep, 8);
    return tile.At(Row(i % kRepeat), Column() / kChunk) + (i - i % kRepeat) * kThreads;
  }

  // source(i) is the Source of the chunk at (Row(i), Column()).
  template <typename SourceOf>
  __device__ __forceinline__ void Start(Target& tile, const SourceOf& source) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) copies_[i].Start(Place(tile, i), source(i));
  }

  __device__ __forceinline__ void Finish(Target& tile) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) copies_[i].Finish(Place(tile, i));
  }

 private:
  typename Isa::Copy copies_[kCount];
};

}  // namespace kernelserve::mma
