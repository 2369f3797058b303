// The FP8 GEMM's Store for gated weights: silu(gate) * up, quantised for the next GEMM.
#pragma once

#include <cstdint>

#include "kernels/lib/quantized/sm90/fp8_kernel.cuh"
#include "kernels/lib/sm90/fast_math.cuh"

namespace kernelserve::sm90::gemm::fp8 {

using Gated = TileShape<Units::kGated>;

// A tile's 128 columns are one block of the results, and four lanes hold a row of it. Each warp
// passes its 16 rows through shared memory, so that it writes whole lines.
class QuantizingStore {
 public:
  using Target = Activations;
  static constexpr bool kBorrowsStage = false;

  template <typename Storage>
  __device__ QuantizingStore(const Target& target, Storage& shared, int consumer)
      : target_(target), staging_(shared.staging[consumer]) {}

  __device__ static void Start(Gated::Sums& /*sums*/, const WarpgroupTile& /*tile*/) {}

  __device__ __forceinline__ void Write(Gated::Sums& sums, const WarpgroupTile& tile,
                                        uint32_t /*x*/) const {
    auto& [values, up] = sums;
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = FastSilu(values[i]) * up[i];
      largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(values[i]));
    }
    const int first_row = WarpIndex() % 4 * 16;
    const int block = tile.column / kFp8Block;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const quantized::Encoder encode(gpu::LaneMax<4>(largest[half]));
      const int row = first_row + half * 8 + LaneIndex() / 4;
      if (LaneIndex() % 4 == 0 && row < tile.rows)
        *target_.Scale(tile.row + row, block) = encode.scale();
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) {
        const int column = WarpgroupTile::ColumnOf(i);
        uint8_t* const chunk = staging_ + SwizzledOffset(row, column / 16);
        reinterpret_cast<uint16_t*>(chunk + column % 16)[LaneIndex() % 4] =
            encode(values[i], values[i + 1]);
      }
    }
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = first_row + 4 * pass + LaneIndex() / 8;
      if (row >= tile.rows) continue;
      reinterpret_cast<uint4*>(target_.Block(tile.row + row, block))[LaneIndex() % 8] =
          *reinterpret_cast<const uint4*>(staging_ + SwizzledOffset(row, LaneIndex() % 8));
    }
    __syncwarp();
  }

 private:
  static constexpr int kCount = Gated::kWidth / 2;

  const Target& target_;
  uint8_t* staging_;
};

}  // namespace kernelserve::sm90::gemm::fp8
