// The Store for gated weights: silu(gate) * up, for rows in the order of StoredRow.
#pragma once

#include <cstdint>

#include "kernels/lib/mxfp8/sm90/weights.h"
#include "kernels/lib/sm90/gemm/epilogue.cuh"

namespace kernelserve::sm90::gemm {

// A thread's first row is a gate's, and its second the matching row of the up projection. The
// results are half as many as the accumulators, and go straight from the registers.
template <int kWidth>
class GatedStore : public ImmediateStore {
 public:
  struct Target {
    uint16_t* data;  // [the GEMM's columns, inner]
    int inner;
    bool f16;  // Or else bf16.
  };

  __device__ GatedStore(const Target& to, uint8_t* /*staging*/, int /*consumer*/) : to_(to) {}

  __device__ __forceinline__ void Begin(Accumulators& accum, const WarpgroupTile& wg_tile) const {
    const WarpgroupTile mine = wg_tile.ForThread(0);
    const int columns = mine.rows > 0 ? mine.columns : 0;
    uint16_t* const out =
        to_.data + int64_t{mine.column} * to_.inner + StoredRow(mine.row, to_.inner);
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) {
      if (i % kRunLength == 0 && WarpgroupTile::ColumnOf(i) >= wg_tile.columns) break;
      const float first = FastSilu(accum[i]) * accum[i + 2];
      const float second = FastSilu(accum[i + 1]) * accum[i + 3];
      const uint32_t pair =
          to_.f16 ? gpu::Pack2<gpu::Half>(first, second) : gpu::Pack2<gpu::BFloat16>(first, second);
      const int column = WarpgroupTile::ColumnOf(i);
      if (column < columns) out[int64_t{column} * to_.inner] = pair;
      if (column + 1 < columns) out[int64_t{column + 1} * to_.inner] = pair >> 16;
    }
  }

 private:
  static constexpr int kRunLength = 16;  // Between looks for the tile's end.

  const Target& to_;
};

}  // namespace kernelserve::sm90::gemm
