// The unit of work of the Hopper matrix product, and how units are ordered.
//
// The product is left·rightᵀ. A tile takes 128 rows of `left` and up to 256 of `right`, which
// become its columns. That width is chosen at run time and in fine steps, so a caller may put
// whichever factor is short or ragged on the right, and have the result stored transposed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/core/arith.h"

namespace kernelserve::sm90::matmul {

inline constexpr int kConsumers = 2;  // Warpgroups that multiply.
inline constexpr int kConsumerRows = 64;
inline constexpr int kTileRows = kConsumers * kConsumerRows;
inline constexpr int kMaxWidth = 256;
inline constexpr int kWidthStep = 16;
// With an MN-major operand, which keeps the compile time down.
inline constexpr int kCoarseWidthStep = 64;
inline constexpr int kTf32WidthStep = 32;
inline constexpr int kBlockK = 64;  // One swizzled row of 16-bit values.

// The values of k in a k-block, which is always one swizzled row of the left operand.
constexpr int BlockDepth(int element_bytes) { return 2 * kBlockK / element_bytes; }

// Sizes and tile numbers are 32-bit, with room for the overshoot of the last tiles.
inline constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max() - (1 << 16);

struct Tile {
  int row;
  int column;
  int rows;  // Either count is 0 for a block that only keeps its cluster company.
  int columns;
  int left_matrix;
  int right_matrix;
  int out_matrix;
  int first_k_block;
  int k_blocks;  // 0 ends the work.
};

// The operand that the blocks of a cluster have in common. Each loads a part of it for all.
enum class Share : uint8_t { kLeft, kRight };

// A division takes over 100 cycles, and the first tile's are on the way to the first load.
KS_HOST_DEVICE inline uint32_t Quotient(uint32_t dividend, uint32_t divisor) {
  return dividend < divisor ? 0 : dividend / divisor;
}

// A place in the grid of clusters' tiles.
struct Cell {
  int row;
  int column;
};

// Walks the grid in bands of `band` columns, so that the tiles in flight form a block and find
// each other's operands in L2. Every other band runs upward, to start on rows that are still there.
KS_HOST_DEVICE inline Cell BandedCell(uint32_t index, uint32_t rows, uint32_t columns,
                                      uint32_t band) {
  band = std::min(band, columns);
  const uint32_t which = Quotient(index, band * rows);
  const uint32_t within = index - which * band * rows;
  const uint32_t width = std::min(band, columns - which * band);
  const uint32_t row = within / width;
  return {static_cast<int>(which % 2 == 0 ? row : rows - 1 - row),
          static_cast<int>(which * band + within - row * width)};
}

}  // namespace kernelserve::sm90::matmul
