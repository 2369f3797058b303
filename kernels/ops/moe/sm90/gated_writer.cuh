// The output of a product with gated weights: silu(gate) * up, for rows in the order of StoredRow.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/quick_activation.cuh"
#include "kernels/ops/gemm/sm90/writer.cuh"
#include "kernels/ops/mxfp8/sm90/weights.h"

namespace kernelserve::sm90::matmul {

// A thread's first row is a gate's, and its second the matching row of the up projection. The
// results are half as many as the sums, and go straight from the registers.
template <int kWidth>
class GatedWriter : public ImmediateOutput {
 public:
  struct Target {
    uint16_t* data;  // [the product's columns, inner]
    int inner;
    bool f16;  // Or else bf16.
  };

  __device__ GatedWriter(const Target& to, uint8_t* /*staging*/, int /*consumer*/) : to_(to) {}

  __device__ __forceinline__ void Take(Sums& sums, const Patch& patch) const {
    const Patch mine = patch.ForThread(0);
    const int columns = mine.rows > 0 ? mine.columns : 0;
    uint16_t* const out =
        to_.data + int64_t{mine.column} * to_.inner + StoredRow(mine.row, to_.inner);
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) {
      if (i % kRunSums == 0 && Patch::ColumnOf(i) >= patch.columns) break;
      const float first = QuickSilu(sums[i]) * sums[i + 2];
      const float second = QuickSilu(sums[i + 1]) * sums[i + 3];
      const uint32_t pair =
          to_.f16 ? gpu::Pack2<gpu::Half>(first, second) : gpu::Pack2<gpu::BFloat16>(first, second);
      const int column = Patch::ColumnOf(i);
      if (column < columns) out[int64_t{column} * to_.inner] = pair;
      if (column + 1 < columns) out[int64_t{column + 1} * to_.inner] = pair >> 16;
    }
  }

 private:
  static constexpr int kRunSums = 16;  // Between looks for the tile's end.

  const Target& to_;
};

}  // namespace kernelserve::sm90::matmul
