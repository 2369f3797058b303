// The slow way to one sum of an MXFP8 product, which takes any scales. The matrix units give NaN or
// Inf wherever a value did not fit in bf16, so only such sums need it.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/patch.cuh"
#include "kernels/ops/grouped_gemm/group_table.h"
#include "kernels/ops/mxfp8/convert.cuh"
#include "kernels/ops/mxfp8/sm90/weights.h"

namespace kernelserve::sm90::matmul {

// A factor as the request gave it.
struct GivenFactor {
  mxfp8::Layout layout;
  const void* values;
  const void* scales;  // Null if the values are bf16.

  __device__ float Headroom() const { return scales == nullptr ? 1 : mxfp8::kHeadroom; }

  // Four values from `l` on, times Headroom.
  __device__ gpu::Vector<float, 4> Load(int matrix, int row, int l) const {
    const int64_t index = ((matrix * layout.rows + row) * layout.k + l) / 4;
    if (scales == nullptr) {
      const uint2 pairs = static_cast<const uint2*>(values)[index];
      const float2 low = gpu::Unpack2<gpu::BFloat16>(pairs.x);
      const float2 high = gpu::Unpack2<gpu::BFloat16>(pairs.y);
      return {{low.x, low.y, high.x, high.y}};
    }
    const int64_t scale = layout.RowOffset(matrix, row) + layout.ColumnOffset(l / mxfp8::kBlock);
    return mxfp8::DecodeElements(
        static_cast<const uint32_t*>(values)[index],
        mxfp8::ScaleValue(static_cast<const uint8_t*>(scales)[scale]) * mxfp8::kHeadroom);
  }
};

struct ExactProduct {
  // Of one multiplication, on a busy multiprocessor.
  static constexpr double kStepSeconds = 3e-10;

  GivenFactor x;
  GivenFactor w;

  // Over k from `begin` to `end`.
  __device__ float Sum(int x_row, int matrix, int w_row, int begin, int end) const {
    float sum = 0;
#pragma unroll 1
    for (int l = begin; l < end && !isnan(sum); l += 4) {
      const auto left = x.Load(0, x_row, l);
      const auto right = w.Load(matrix, w_row, l);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += left.values[i] * right.values[i];
    }
    return sum / (x.Headroom() * w.Headroom());
  }
};

// The epilogue that replaces each sum that is not finite, in tiles up to kWidth wide.
template <int kWidth>
struct RedoEpilogue {
  ExactProduct exact;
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
    return exact.Sum(x_rows == nullptr ? column : x_rows[column],
                     table.starts == nullptr ? 0 : table.GroupOfRow(column),
                     StoredRow(row, gate_rows), begin, begin + depth);
  }
};

}  // namespace kernelserve::sm90::matmul
