// Stores finished sums, while the next tile's MMAs run.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/tma.cuh"
#include "kernels/ops/gemm/sm90/patch.cuh"

namespace kernelserve::sm90::matmul {

// A dense stack of matrices.
struct Destination {
  CUtensorMap map;  // Only if `aligned` and of 16-bit values.
  void* data;
  int64_t matrix_stride;
  int pitch;
  DType dtype;
  bool transposed;  // A tile's columns are rows here.
  bool aligned;     // Rows start at multiples of 16 bytes.

  static Result<Destination> Make(void* data, DType dtype, int64_t matrices, int64_t rows,
                                  int64_t columns, bool transposed) {
    Destination made = {{},
                        data,
                        rows * columns,
                        static_cast<int>(columns),
                        dtype,
                        transposed,
                        columns * SizeOf(dtype) % 16 == 0};
    if (made.aligned && dtype != DType::kF32) {
      KS_ASSIGN_OR_RETURN(made.map, MakeTensorMap(data, dtype,
                                                  {{columns, 1, kSquare},
                                                   {rows, columns, kSquare},
                                                   {matrices, rows * columns, 1}}));
    }
    return made;
  }

  // From a tile's coordinates to the stored ones.
  __device__ Patch Orient(const Patch& p) const {
    return transposed ? Patch{p.matrix, p.column, p.row, p.columns, p.rows} : p;
  }

  template <typename T>
  __device__ T* Start(const Patch& oriented) const {
    return static_cast<T*>(data) + oriented.matrix * matrix_stride + int64_t{oriented.row} * pitch +
           oriented.column;
  }
};

// Straight from the registers: in either orientation a warp's store fills whole sectors.
template <int kWidth>
__device__ __forceinline__ void StoreFloats(const Destination& to, Sums& sums, const Patch& patch) {
  const int64_t down = to.transposed ? 1 : to.pitch;
  const int64_t across = to.transposed ? to.pitch : 1;
  ForEachSquare<kWidth>(sums, patch, [&](const SquareSums& values, const Patch& mine) {
    float* const out = to.Start<float>(to.Orient(mine));
    if (to.aligned && !to.transposed) {
#pragma unroll
      for (int i = 0; i < kSquareSums; i += 2) {
        if (!mine.Holds(i)) continue;
        *reinterpret_cast<float2*>(out + Patch::RowOf(i) * down + Patch::ColumnOf(i)) = {
            values[i], values[i + 1]};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        if (mine.Holds(i)) out[Patch::RowOf(i) * down + Patch::ColumnOf(i) * across] = values[i];
      }
    }
  });
}

// The base of an output whose Take stores everything at once, so that nothing is ever pending.
struct ImmediateOutput {
  __device__ static bool pending() { return false; }
  __device__ static int NextStepAfter(int k_blocks) { return k_blocks; }
  __device__ static void Step() {}
  __device__ static void SpreadOver(uint8_t* /*ring*/) {}
  __device__ static void Close() {}
};

// For f32 results alone, which leaves the registers that Writer holds to the multiplier.
class FloatWriter : public ImmediateOutput {
 public:
  using Target = Destination;

  __device__ FloatWriter(const Destination& to, uint8_t* /*staging*/, int /*consumer*/) : to_(to) {}

  __device__ __forceinline__ void Take(Sums& sums, const Patch& patch) const {
    StoreFloats<kMaxWidth>(to_, sums, patch);
  }

 private:
  const Destination& to_;
};

// One per consumer thread. 16-bit results are rounded into spare registers, which frees the sums
// at once, and then leave square by square, between the next tile's k-blocks. No tile may be
// wider than kWidth.
template <int kWidth = kMaxWidth>
class Writer {
 public:
  using Target = Destination;

  // `staging` has room for one square.
  __device__ Writer(const Destination& to, uint8_t* staging, int consumer)
      : to_(to), staging_(staging), consumer_(consumer) {}

  // Nothing may be pending.
  __device__ __forceinline__ void Take(Sums& sums, const Patch& patch) {
    if (to_.dtype == DType::kF32) StoreFloats<kWidth>(to_, sums, patch);
    // Rounding even then shows the compiler that the old values are dead.
    if (to_.dtype == DType::kF16) {
      Round<gpu::Half>(sums);
    } else {
      Round<gpu::BFloat16>(sums);
    }
    patch_ = patch;
    if (to_.dtype == DType::kF32) patch_.columns = 0;
    done_ = 0;
  }

  __device__ bool pending() const { return done_ < patch_.columns; }

  // How many of the next tile's k-blocks to start before the next Step. The consumers take turns,
  // so that one always feeds the matrix units. The second saves a square for the end: it then lags,
  // and has MMAs left to run while the first is between tiles.
  __device__ int NextStepAfter(int k_blocks) const {
    if (!pending()) return k_blocks;
    if (consumer_ == 1 && done_ + kSquare >= patch_.columns) return k_blocks - 1;
    const int gap = min(k_blocks / (kConsumers * kSquares), 2);
    return gap * (done_ / kSquare * kConsumers + consumer_ + 1);
  }

  // The whole warpgroup stores the next square.
  __device__ __forceinline__ void Step() {
    uint8_t* const buffer = staging_;
    if (roomy_) {
      staging_ += kSquareBytes;
    } else {
      WaitStoresRead();
      NamedSync(1 + consumer_, kWarpgroupSize);
    }
    if (to_.transposed) {
      Stage<true>(SharedAddress(buffer));
    } else {
      Stage<false>(SharedAddress(buffer));
    }
    FenceSharedForAsync();
    NamedSync(1 + consumer_, kWarpgroupSize);
    const Patch square = to_.Orient({patch_.matrix, patch_.row, patch_.column + done_, patch_.rows,
                                     min(patch_.columns - done_, kSquare)});
    // TMA would clip a square at the matrix's edge, but not at a tile's.
    if (!to_.aligned) {
      Copy<uint16_t>(buffer, square);
    } else if (square.rows < kSquare || square.columns < kSquare) {
      Copy<uint4>(buffer, square);
    } else if (threadIdx.x % kWarpgroupSize == done_ / kSquare * kWarpSize) {
      // The warps take turns, as issuing holds one up.
      TmaStore(to_.map, {square.column, square.row, square.matrix}, SharedAddress(buffer));
      CommitStores();
    }
    done_ += kSquare;
  }

  // After the last tile: gives each square a buffer of its own, so that none waits for the one
  // before. Once both consumers are here, nothing else uses the ring.
  __device__ void SpreadOver(uint8_t* ring) {
    NamedSync(1 + kConsumers, kConsumers * kWarpgroupSize);
    staging_ = ring + consumer_ * kSquares * kSquareBytes;
    roomy_ = true;
  }

  // Shared memory must outlive the stores that read it.
  __device__ void Close() { WaitStoresRead(); }

 private:
  static constexpr int kFragments = kWidth / 16;
  static constexpr int kSquareFragments = kSquare / 16;

  template <typename T>
  __device__ __forceinline__ void Round(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) PackFragment<T>(held_[i], sums, i);
  }

  template <bool kTransposed>
  __device__ __forceinline__ void Stage(uint32_t buffer) const {
    const int warp = threadIdx.x % kWarpgroupSize / kWarpSize;
    const int lane = LaneIndex();
#pragma unroll
    for (int square = 0; square < kWidth / kSquare; ++square) {
      if (square * kSquare != done_) continue;
#pragma unroll
      for (int i = 0; i < kSquareFragments; ++i) {
        const uint32_t offset =
            kTransposed ? SwizzledOffset(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2) +
                              16 * i * kRowBytes
                        : SwizzledOffset(16 * warp + lane % 16, lane / 16) ^ (32 * i);
        StoreMatrices<kTransposed>(buffer + offset, held_[square * kSquareFragments + i]);
      }
    }
  }

  template <typename Piece>
  __device__ __forceinline__ void Copy(const uint8_t* buffer, const Patch& square) const {
    constexpr int kPerRow = kRowBytes / sizeof(Piece);
    const int thread = threadIdx.x % kWarpgroupSize;
    const int byte = thread % kPerRow * sizeof(Piece);
    if (byte / 2 >= square.columns) return;
    uint16_t* const out = to_.Start<uint16_t>(square) + byte / 2;
#pragma unroll 1
    for (int row = thread / kPerRow; row < square.rows; row += kWarpgroupSize / kPerRow) {
      *reinterpret_cast<Piece*>(out + int64_t{row} * to_.pitch) =
          *reinterpret_cast<const Piece*>(buffer + SwizzledOffset(row, byte / 16) + byte % 16);
    }
  }

  const Destination& to_;
  uint8_t* staging_;
  int consumer_;
  uint32_t held_[kFragments][4];
  Patch patch_ = {.columns = kSquare};  // At first a square of no rows, for a dry run.
  int done_ = 0;                        // Columns of the patch.
  bool roomy_ = false;
};

}  // namespace kernelserve::sm90::matmul
