// The slow way to one sum of an MXFP8 product, which takes any scales. The matrix units give NaN or
// Inf wherever a value did not fit in bf16, so only such sums need it.
#pragma once

#include <cstdint>

#include "kernels/lib/mxfp8/decode.cuh"
#include "kernels/ops/gemm/sm90/patch.cuh"
#include "kernels/ops/grouped_gemm/group_table.h"
#include "kernels/ops/mxfp8/sm90/weights.h"

namespace kernelserve::sm90::matmul {

// The epilogue that replaces each sum that is not finite, in tiles up to kWidth wide.
template <int kWidth>
struct RedoEpilogue {
  mxfp8::ExactGemm exact;
  int split_depth;                      // Split s of k goes to matrix s.
  grouped_gemm::GroupTable table = {};  // Without one, w is a single matrix.
  const int* x_rows = nullptr;          // Each column's row of x, if that is gathered.
  int gate_rows = 0;                    // For StoredRow.

  __device__ void Prefetch(const Patch& /*patch*/) const {}

  __device__ __forceinline__ void Apply(Sums& sums, const Patch& patch) const {
    if (!__any_sync(~0U, MayHaveMisfit(sums, patch.columns))) return;
    ForEachSquare<kWidth>(sums, patch, [&](SquareSums& values, const Patch& mine) {
      uint32_t wanted = 0;
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        if (mine.Holds(i) && !isfinite(values[i])) wanted |= 1U << i;
      }
      for (; wanted != 0; wanted &= wanted - 1) {
        const int which = __ffs(wanted) - 1;
        const float sum =
            Redo(mine.matrix, mine.row + Patch::RowOf(which), mine.column + Patch::ColumnOf(which));
#pragma unroll
        for (int i = 0; i < kSquareSums; ++i) values[i] = i == which ? sum : values[i];
      }
      __syncwarp();
    });
  }

 private:
  // A misfit spoils a whole row or column, so it is enough to look at a thread's first row and one
  // sum of its second. A false alarm only costs a closer look.
  __device__ __forceinline__ static bool MayHaveMisfit(const Sums& sums, int columns) {
    float probes[2] = {sums[2]};
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) {
      if (i % kSquareSums == 0 && Patch::ColumnOf(i) >= columns) break;
      if (Patch::ColumnOf(i) < columns) probes[i / 4 % 2] += sums[i] * sums[i + 1];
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

}  // namespace kernelserve::sm90::matmul
