// The small kernels around the Hopper MXFP8 products.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/ops/mxfp8/sm90/exact.cuh"

namespace kernelserve::sm90::matmul {

// A block makes the scales of one tile and k-block at a time. Padding gets 0, as its elements do.
static __global__ void __launch_bounds__(kTileScales)
    PackScalesKernel(const GivenFactor w, int gate_rows, uint8_t* packed) {
  const mxfp8::Layout& layout = w.layout;
  const int64_t k_blocks = CeilDiv(layout.k, kBlockK);
  const int64_t row_tiles = CeilDiv(layout.rows, kTileRows);
  const int down = threadIdx.x / kRowScales;
  const int across = threadIdx.x % kRowScales;
  for (int64_t tile = blockIdx.x; tile < PackedScaleTiles(layout); tile += gridDim.x) {
    const int64_t matrix = tile / k_blocks / row_tiles;
    const int row = tile / k_blocks % row_tiles * kTileRows + down;
    const int64_t column = tile % k_blocks * kRowScales + across;
    uint8_t scale = 0;
    if (row < layout.rows && column * mxfp8::kBlock < layout.k) {
      const int stored = StoredRow(row, gate_rows);
      const int64_t block = (matrix * layout.rows + stored) * (layout.k / mxfp8::kBlock) + column;
      const uint4 low = static_cast<const uint4*>(w.values)[2 * block];
      const uint4 high = static_cast<const uint4*>(w.values)[2 * block + 1];
      const int64_t at = layout.RowOffset(matrix, stored) + layout.ColumnOffset(column);
      scale = PackedScale(static_cast<const uint8_t*>(w.scales)[at],
                          {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w});
    }
    packed[tile * kTileScales + PackedScaleOffset(down, across)] = scale;
  }
}

// An MXFP8 factor on its way to bf16. With no `out` there is nothing to do.
struct Expansion {
  static constexpr int kThreads = 256;
  static constexpr int kPiece = 8;  // Values that a thread moves at once.
  static constexpr int kPiecesPerThread = 4;

  GivenFactor from;
  void* out;

  __host__ __device__ int64_t pieces() const {
    return out == nullptr ? 0 : from.layout.blocks() * (mxfp8::kBlock / kPiece);
  }

  // Returns whether this thread met a value that does not fit. Those become NaN.
  __device__ bool Run() const {
    bool misfit = false;
    const int64_t count = pieces();
    for (int64_t first = int64_t{blockIdx.x} * kThreads * kPiecesPerThread + threadIdx.x;
         first < count; first += gpu::GridThreads() * kPiecesPerThread) {
      uint2 elements[kPiecesPerThread];
      uint8_t scales[kPiecesPerThread];
#pragma unroll
      for (int i = 0; i < kPiecesPerThread; ++i) {
        const int64_t piece = min(first + i * kThreads, count - 1);
        elements[i] = static_cast<const uint2*>(from.values)[piece];
        scales[i] = static_cast<const uint8_t*>(
            from.scales)[from.layout.ScaleOfBlock(piece / (mxfp8::kBlock / kPiece))];
      }
#pragma unroll
      for (int i = 0; i < kPiecesPerThread; ++i) {
        const uint2 low = Expand(elements[i].x, scales[i], misfit);
        const uint2 high = Expand(elements[i].y, scales[i], misfit);
        const int64_t piece = first + i * kThreads;
        if (piece < count) static_cast<uint4*>(out)[piece] = {low.x, low.y, high.x, high.y};
      }
    }
    return misfit;
  }

 private:
  __device__ static uint2 Expand(uint32_t elements, uint8_t scale, bool& misfit) {
    auto [values] = mxfp8::DecodeElements(elements, mxfp8::ScaleValue(scale));
    if (scale < kLeastExactScale || scale > kGreatestExactScale) {
#pragma unroll
      for (float& value : values) {
        if (isnan(value) || (isfinite(value) && __float_as_uint(value) << 16 == 0)) continue;
        value = NAN;
        misfit = true;
      }
    }
    return {gpu::Pack2<gpu::BFloat16>(values[0], values[1]),
            gpu::Pack2<gpu::BFloat16>(values[2], values[3])};
  }
};

// Each block writes its own entry of `misfits`, if that is given, so nothing needs clearing first.
static __global__ void __launch_bounds__(Expansion::kThreads)
    ExpandKernel(const __grid_constant__ std::array<Expansion, 2> factors, int* misfits) {
  LetNextKernelStart();
  bool misfit = false;
#pragma unroll 1
  for (const Expansion& factor : factors) misfit |= factor.Run();
  misfit = __syncthreads_or(misfit) != 0;
  if (misfits != nullptr && threadIdx.x == 0) misfits[blockIdx.x] = misfit;
}

// Follows a bf16 product of expanded factors, and ends at once unless a value did not fit.
static __global__ void RedoKernel(const ExactProduct exact, const int* misfits, int count,
                                  gpu::BFloat16* out) {
  WaitForEarlierKernel();
  int misfit = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) misfit |= misfits[i];
  if (__syncthreads_or(misfit) == 0) return;
  const int64_t n = exact.w.layout.rows;
  for (int64_t i = gpu::GlobalThread(); i < exact.x.layout.rows * n; i += gpu::GridThreads()) {
    if (isfinite(gpu::ToFloat(out[i]))) continue;
    out[i] = gpu::FromFloat<gpu::BFloat16>(exact.Sum(i / n, 0, i % n, 0, exact.w.layout.k));
  }
}

}  // namespace kernelserve::sm90::matmul
