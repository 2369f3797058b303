// A consumer's part of a tile, and walking its sums in squares of 64 columns.
#pragma once

#include "kernels/ops/gemm/sm90/multiply.cuh"

namespace kernelserve::sm90::matmul {

inline constexpr int kSquares = kMaxWidth / kSquare;
inline constexpr int kSquareSums = kSums / kSquares;
using SquareSums = float[kSquareSums];

struct Patch {
  int matrix;
  int row;
  int column;
  int rows;
  int columns;  // 0 if there is nothing to do.

  __device__ static Patch Of(const Tile& tile, int consumer) {
    const int rows = min(tile.rows - consumer * kConsumerRows, kConsumerRows);
    return {tile.out_matrix, tile.row + consumer * kConsumerRows, tile.column, rows,
            rows > 0 ? tile.columns : 0};
  }

  // The same, starting at this thread's first sum in a square. The counts may go negative.
  __device__ Patch ForThread(int square) const {
    const int down = threadIdx.x % kWarpgroupSize / kWarpSize * 16 + LaneIndex() / 4;
    const int across = square * kSquare + LaneIndex() % 4 * 2;
    return {matrix, row + down, column + across, rows - down, columns - across};
  }

  // Where a thread's i-th sum lies, from its first.
  __device__ static constexpr int RowOf(int i) { return i / 2 % 2 * 8; }
  __device__ static constexpr int ColumnOf(int i) { return i / 4 * 8 + i % 2; }
  __device__ bool Holds(int i) const { return RowOf(i) < rows && ColumnOf(i) < columns; }
};

// Calls body(square's sums, patch.ForThread(square)), which may change the sums. Registers cannot
// be indexed at run time, so they are copied in and out: `body` is then compiled only once.
// Sums past kWidth columns are left alone, which frees their registers.
template <int kWidth = kMaxWidth, typename Body>
__device__ __forceinline__ void ForEachSquare(Sums& sums, const Patch& patch, Body body) {
#pragma unroll 1
  for (int square = 0; square * kSquare < patch.columns; ++square) {
    SquareSums values;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if (i < kSquareSums || i / kSquareSums == square) values[i % kSquareSums] = sums[i];
    }
    body(values, patch.ForThread(square));
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if (i / kSquareSums == square) sums[i] = values[i % kSquareSums];
    }
  }
}

}  // namespace kernelserve::sm90::matmul
