// The output of the MXFP8 products, whose tiles' columns are its rows.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/writer.cuh"

namespace kernelserve::sm90::matmul {

// Writer stores between the next tile's k-blocks, behind MMAs that are already queued. Those that
// read registers cannot queue, so here each pause would idle the matrix units. This stores a whole
// tile at once, and each warp by itself: its 16 rows fill a sector in each row of the output.
template <int kWidth>
class PromptWriter : public ImmediateOutput {
 public:
  using Target = Destination;  // Transposed, and of bf16 or f32.

  __device__ PromptWriter(const Destination& to, uint8_t* staging, int /*consumer*/)
      : to_(to), staging_(staging + Warp() * kFragments * kFragmentBytes) {}

  __device__ __forceinline__ void Take(Sums& sums, const Patch& patch) const {
    if (to_.dtype == DType::kF32) return StoreFloats<kWidth>(to_, sums, patch);
    const int lane = LaneIndex();
    // A piece is eight rows of one column, and each lane copies one from each fragment.
    const int down = Warp() * 16 + lane % 2 * 8;
    const int rows = min(patch.rows - down, 8);
    const uint8_t* const pieces = staging_ + PieceOffset(lane / 2, lane % 2);
    uint16_t* const out = to_.Start<uint16_t>(to_.Orient(patch)) + down;
#pragma unroll
    for (int square = 0; square < kWidth / kSquare; ++square) {
      if (square * kSquare >= patch.columns) break;
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        uint32_t fragment[4];
        PackFragment<gpu::BFloat16>(fragment, sums, square * kFragments + i);
        StoreMatrices<true>(SharedAddress(staging_) + i * kFragmentBytes +
                                PieceOffset(lane / 16 * 8 + lane % 8, lane / 8 % 2),
                            fragment);
      }
      __syncwarp();
      const int column = square * kSquare + lane / 2;
      if (rows > 0) Copy(pieces, out + int64_t{column} * to_.pitch, rows, patch.columns - column);
      __syncwarp();
    }
  }

 private:
  static constexpr int kFragments = kSquare / 16;
  static constexpr int kFragmentBytes = kWarpSize * 16;

  __device__ static int Warp() { return threadIdx.x % kWarpgroupSize / kWarpSize; }

  // Free of bank conflicts both for eight columns' halves and for both halves of four columns.
  __device__ static int PieceOffset(int column, int half) {
    return ((column / 8 * 16 + half * 8 + column % 8) ^ half * 4) * 16;
  }

  __device__ __forceinline__ void Copy(const uint8_t* pieces, uint16_t* out, int rows,
                                       int columns) const {
    const int64_t stride = int64_t{16} * to_.pitch;
    if (to_.aligned) {
      uint4 values[kFragments];
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        values[i] = *reinterpret_cast<const uint4*>(pieces + i * kFragmentBytes);
      }
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        if (16 * i < columns) *reinterpret_cast<uint4*>(out + i * stride) = values[i];
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kFragments && 16 * i < columns; ++i) {
      const auto* const piece = reinterpret_cast<const uint16_t*>(pieces + i * kFragmentBytes);
#pragma unroll 1
      for (int row = 0; row < rows; ++row) out[i * stride + row] = piece[row];
    }
  }

  const Destination& to_;
  uint8_t* staging_;
};

}  // namespace kernelserve::sm90::matmul
