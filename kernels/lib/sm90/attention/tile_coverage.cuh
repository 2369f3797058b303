// What a mask does to a tile of scores, for each warpgroup's rows of it.
#pragma once

#include "kernels/lib/attention/mask_blocks.cuh"
#include "kernels/lib/sm90/attention/token_map.h"

namespace kernelserve::attention::fmha {

// Positions in a sequence.
struct Tokens {
  int first;
  int count;  // From `first` to the last that matters. It may be more than a tile, or below 1.
};

struct TileCoverage {
  uint32_t bits;  // A Coverage in each two.

  // The rows start at a multiple of a warpgroup's, so each warpgroup lies in one row of blocks.
  template <int kWarpgroups, int kColumns, bool kRowsAreKeys>
  __device__ static TileCoverage Of(const MaskBlocks& blocks, int64_t plane, Tokens rows,
                                    Tokens columns) {
    static_assert(MaskBlocks::kSize == kWarpgroupRows);
    uint32_t bits = 0;
#pragma unroll 1
    for (int group = 0; group < kWarpgroups; ++group) {
      if (group * kWarpgroupRows >= rows.count || columns.count <= 0) break;
      const int row = rows.first + group * kWarpgroupRows;
#pragma unroll
      for (int i = 0; i < kColumns - 1 + MaskBlocks::kSize; i += MaskBlocks::kSize) {
        const int column = columns.first + min(min(i, kColumns - 1), columns.count - 1);
        bits |= (kRowsAreKeys ? blocks.At(plane, column, row) : blocks.At(plane, row, column))
                << 2 * group;
      }
    }
    return {bits};
  }

  // kShown for every warpgroup.
  __device__ static constexpr TileCoverage Whole() { return {0x55}; }

  __device__ bool ShowsAny() const { return (bits & Whole().bits) != 0; }
  __device__ bool ChangesAny() const { return (bits & ~Whole().bits) != 0; }
  __device__ Coverage OfWarpgroup(int group) const {
    return static_cast<Coverage>(bits >> 2 * group & kMixed);
  }
};

}  // namespace kernelserve::attention::fmha
