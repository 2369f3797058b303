// The output of the MXFP8 products, whose tiles' columns are its rows.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/writer.cuh"

namespace kernelserve::sm90::matmul {

// Writer stores between the next tile's k-blocks, behind MMAs that are already queued. Those that
// read registers cannot queue, so here each pause would idle the matrix units. This stores a whole
// tile at once.
template <int kWidth>
class PromptWriter : public ImmediateOutput {
 public:
  using Target = Destination;  // Transposed, and of bf16 or f32.

  __device__ PromptWriter(const Destination& to, uint8_t* staging, int consumer)
      : to_(to), staging_(staging), consumer_(consumer) {}

  __device__ __forceinline__ void Take(Sums& sums, const Patch& patch) const {
    if (to_.dtype == DType::kF32) return StoreFloats<kWidth>(to_, sums, patch);
#pragma unroll
    for (int done = 0; done < kWidth; done += kSquare) {
      if (done >= patch.columns) break;
      uint32_t fragments[kFragments][4];
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        PackFragment<gpu::BFloat16>(fragments[i], sums, done / 16 + i);
      }
      NamedSync(1 + consumer_, kWarpgroupSize);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        StoreMatrices<true>(SharedAddress(staging_) + TransposedFragmentOffset(i), fragments[i]);
      }
      NamedSync(1 + consumer_, kWarpgroupSize);
      Copy(to_.Orient({patch.matrix, patch.row, patch.column + done, patch.rows,
                       min(patch.columns - done, kSquare)}));
    }
  }

 private:
  static constexpr int kFragments = kSquare / 16;

  // Every load is issued before the first store.
  __device__ __forceinline__ void Copy(const Patch& square) const {
    if (!to_.aligned) return CopySquare<uint16_t>(to_, staging_, square);
    constexpr int kChunks = kRowBytes / 16;
    constexpr int kPassRows = kWarpgroupSize / kChunks;
    const int row = threadIdx.x % kWarpgroupSize / kChunks;
    const int chunk = threadIdx.x % kChunks;
    uint4 values[kSquare / kPassRows];
#pragma unroll
    for (int i = 0; i < kSquare / kPassRows; ++i) {
      values[i] = *reinterpret_cast<const uint4*>(staging_ + SwizzledOffset(row, chunk) +
                                                  i * kPassRows * kRowBytes);
    }
    uint16_t* const out = to_.Start<uint16_t>(square) + int64_t{row} * to_.pitch + 8 * chunk;
#pragma unroll
    for (int i = 0; i < kSquare / kPassRows; ++i) {
      if (8 * chunk >= square.columns || row + i * kPassRows >= square.rows) continue;
      *reinterpret_cast<uint4*>(out + int64_t{i * kPassRows} * to_.pitch) = values[i];
    }
  }

  const Destination& to_;
  uint8_t* staging_;
  int consumer_;
};

}  // namespace kernelserve::sm90::matmul
