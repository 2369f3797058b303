// The Hopper GEMM's Epilogue for MXFP8. The tensor cores give NaN or Inf wherever a value did not
// fit in bf16, and this computes those results again.
#pragma once

#include <cstdint>

#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/mxfp8/decode.cuh"
#include "kernels/lib/mxfp8/sm90/weights.h"
#include "kernels/lib/sm90/gemm/epilogue.cuh"

namespace kernelserve::sm90::gemm {

// Replaces each accumulator that is not finite, in tiles up to kWidth wide.
template <int kWidth>
struct RedoEpilogue {
  mxfp8::ExactGemm exact;
  int split_depth;                 // Split s of k goes to matrix s.
  grouped::GroupTable table = {};  // Without one, w is a single matrix.
  const int* x_rows = nullptr;     // Each column's row of x, if that is gathered.
  int gate_rows = 0;               // For StoredRow.

  __device__ void Prefetch(const WarpgroupTile& /*wg_tile*/) const {}

  __device__ __forceinline__ void Apply(Accumulators& accum, const WarpgroupTile& wg_tile) const {
    if (!__any_sync(~0U, MayNeedRedo(accum, wg_tile.columns))) return;
    ForEachSubtile<kWidth>(
        accum, wg_tile, [&](SubtileAccumulators& values, const WarpgroupTile& mine) {
          uint32_t wanted = 0;
#pragma unroll
          for (int i = 0; i < kSubtileAccumulators; ++i) {
            if (mine.Holds(i) && !isfinite(values[i])) wanted |= 1U << i;
          }
          for (; wanted != 0; wanted &= wanted - 1) {
            const int which = __ffs(wanted) - 1;
            const float sum = Redo(mine.matrix, mine.row + WarpgroupTile::RowOf(which),
                                   mine.column + WarpgroupTile::ColumnOf(which));
#pragma unroll
            for (int i = 0; i < kSubtileAccumulators; ++i) values[i] = i == which ? sum : values[i];
          }
          __syncwarp();
        });
  }

 private:
  // A value that does not fit spoils a whole row or column, so it is enough to look at a thread's
  // first row and one accumulator of its second. A false alarm only costs a closer look.
  __device__ __forceinline__ static bool MayNeedRedo(const Accumulators& accum, int columns) {
    float probes[2] = {accum[2]};
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) {
      if (i % kSubtileAccumulators == 0 && WarpgroupTile::ColumnOf(i) >= columns) break;
      if (WarpgroupTile::ColumnOf(i) < columns) probes[i / 4 % 2] += accum[i] * accum[i + 1];
    }
    return !isfinite(probes[0] + probes[1]);
  }

  __device__ float Redo(int split, int row, int column) const {
    const int begin = split * split_depth;
    const int depth = min(split_depth, static_cast<int>(exact.w.layout.k) - begin);
    return exact.Dot<int>(x_rows == nullptr ? column : x_rows[column],
                          table.starts == nullptr ? 0 : table.GroupOfRow(column),
                          StoredRow(row, gate_rows), begin, begin + depth);
  }
};

}  // namespace kernelserve::sm90::gemm
