// The unit of work of the Hopper GEMM, and how units are ordered.
//
// The GEMM computes A·Bᵀ. A tile takes 128 rows of A and up to 256 rows of B, which become its
// columns. That width is chosen at run time and in fine steps, so an operator may make B of
// whichever input is short or ragged, and have the result stored transposed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/core/arith.h"

namespace kernelserve::sm90::gemm {

inline constexpr int kConsumers = 2;  // Warpgroups that multiply.
inline constexpr int kConsumerRows = 64;
inline constexpr int kTileRows = kConsumers * kConsumerRows;
inline constexpr int kMaxWidth = 256;
inline constexpr int kWidthStep = 16;
// MN-major operands get fewer widths, which keeps the compile time down.
inline constexpr int kCoarseWidthStep = 64;
inline constexpr int kTf32WidthStep = 32;
inline constexpr int kBlockK = 64;  // One swizzled row of 16-bit values.

// The values of k in a k-block, which is always one swizzled row of A.
constexpr int BlockDepth(int element_bytes) { return 2 * kBlockK / element_bytes; }

// Sizes and tile numbers are 32-bit, with room for the overshoot of the last tiles.
inline constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max() - (1 << 16);

// The stored row behind a row of the GEMM. Gated weights have `gate_rows` rows of the gate and
// then as many of the up projection. They take turns by eights, so that a thread has both of a
// pair.
KS_HOST_DEVICE constexpr int StoredRow(int row, int gate_rows) {
  return gate_rows == 0 ? row : row / 16 * 8 + row % 8 + row / 8 % 2 * gate_rows;
}

struct WorkTile {
  int row;
  int column;
  int rows;  // Either count is 0 for a block that only loads for the rest of its cluster.
  int columns;
  int a_matrix;
  int b_matrix;
  int out_matrix;
  int first_k_block;
  int k_blocks;  // 0 ends the work.
};

// The operand that the blocks of a cluster have in common. Each loads a part of it for all.
enum class Multicast : uint8_t { kA, kB };

// A division takes over 100 cycles, and the first tile's are on the way to the first load.
KS_HOST_DEVICE inline uint32_t Quotient(uint32_t dividend, uint32_t divisor) {
  return dividend < divisor ? 0 : dividend / divisor;
}

// A place in the grid of tiles, in which a cluster's tiles count as one.
struct TileCoord {
  int row;
  int column;
};

// Walks the grid in bands of `band` columns, so that the tiles in flight form a block and find
// each other's operands in L2. Every other band runs upward, to start on rows that are still there.
KS_HOST_DEVICE inline TileCoord Rasterize(uint32_t index, uint32_t rows, uint32_t columns,
                                          uint32_t band) {
  band = std::min(band, columns);
  const uint32_t which = Quotient(index, band * rows);
  const uint32_t within = index - which * band * rows;
  const uint32_t width = std::min(band, columns - which * band);
  const uint32_t row = within / width;
  return {static_cast<int>(which % 2 == 0 ? row : rows - 1 - row),
          static_cast<int>(which * band + within - row * width)};
}

}  // namespace kernelserve::sm90::gemm
