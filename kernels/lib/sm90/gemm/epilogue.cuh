// The Epilogue and the Store of kernel.cuh: tools to change finished accumulators, and the ways in
// which they reach global memory.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/lib/sm90/gemm/kernel.cuh"
#include "kernels/lib/sm90/tma.cuh"

namespace kernelserve::sm90::gemm {

inline constexpr int kSubtiles = kMaxWidth / kSubtile;
inline constexpr int kSubtileAccumulators = kAccumulators / kSubtiles;
using SubtileAccumulators = float[kSubtileAccumulators];

struct NoEpilogue {
  __device__ void Prefetch(const WarpgroupTile& /*wg_tile*/) const {}
  __device__ void Apply(Accumulators& /*accum*/, const WarpgroupTile& /*wg_tile*/) const {}
};

// Calls body(subtile's accumulators, wg_tile.ForThread(subtile)), which may change the
// accumulators. Registers cannot be indexed at run time, so they are copied in and out: `body` is
// then compiled only once. Accumulators past kWidth columns are left alone, which frees their
// registers.
template <int kWidth = kMaxWidth, typename Body>
__device__ __forceinline__ void ForEachSubtile(Accumulators& accum, const WarpgroupTile& wg_tile,
                                               Body body) {
#pragma unroll 1
  for (int subtile = 0; subtile * kSubtile < wg_tile.columns; ++subtile) {
    SubtileAccumulators values;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if (i < kSubtileAccumulators || i / kSubtileAccumulators == subtile)
        values[i % kSubtileAccumulators] = accum[i];
    }
    body(values, wg_tile.ForThread(subtile));
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if (i / kSubtileAccumulators == subtile) accum[i] = values[i % kSubtileAccumulators];
    }
  }
}

// The output in global memory, which is a dense stack of matrices.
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
                                                  {{columns, 1, kSubtile},
                                                   {rows, columns, kSubtile},
                                                   {matrices, rows * columns, 1}}));
    }
    return made;
  }

  // From a tile's coordinates to the stored ones.
  __device__ WarpgroupTile Orient(const WarpgroupTile& p) const {
    return transposed ? WarpgroupTile{p.matrix, p.column, p.row, p.columns, p.rows} : p;
  }

  template <typename T>
  __device__ T* Start(const WarpgroupTile& oriented) const {
    return static_cast<T*>(data) + oriented.matrix * matrix_stride + int64_t{oriented.row} * pitch +
           oriented.column;
  }
};

// Stores straight from the registers, since in either orientation a warp's store fills whole
// sectors.
template <int kWidth>
__device__ __forceinline__ void StoreFloats(const Destination& to, Accumulators& accum,
                                            const WarpgroupTile& wg_tile) {
  const int64_t down = to.transposed ? 1 : to.pitch;
  const int64_t across = to.transposed ? to.pitch : 1;
  ForEachSubtile<kWidth>(
      accum, wg_tile, [&](const SubtileAccumulators& values, const WarpgroupTile& mine) {
        float* const out = to.Start<float>(to.Orient(mine));
        if (to.aligned && !to.transposed) {
#pragma unroll
          for (int i = 0; i < kSubtileAccumulators; i += 2) {
            if (!mine.Holds(i)) continue;
            *reinterpret_cast<float2*>(out + WarpgroupTile::RowOf(i) * down +
                                       WarpgroupTile::ColumnOf(i)) = {values[i], values[i + 1]};
          }
        } else {
#pragma unroll
          for (int i = 0; i < kSubtileAccumulators; ++i) {
            if (mine.Holds(i))
              out[WarpgroupTile::RowOf(i) * down + WarpgroupTile::ColumnOf(i) * across] = values[i];
          }
        }
      });
}

// The base of a store whose Begin stores everything at once, so that nothing is ever pending.
struct ImmediateStore {
  __device__ static bool pending() { return false; }
  __device__ static int NextStepAfter(int k_blocks) { return k_blocks; }
  __device__ static void Step() {}
  __device__ static void StageInPipelineBuffers(uint8_t* /*stages*/) {}
  __device__ static void Close() {}
};

// Stores only f32 results, and so leaves to the MMAs the registers that EpilogueStore would hold.
class F32Store : public ImmediateStore {
 public:
  using Target = Destination;

  __device__ F32Store(const Destination& to, uint8_t* /*staging*/, int /*consumer*/) : to_(to) {}

  __device__ __forceinline__ void Begin(Accumulators& accum, const WarpgroupTile& wg_tile) const {
    StoreFloats<kMaxWidth>(to_, accum, wg_tile);
  }

 private:
  const Destination& to_;
};

// The usual store, of which each consumer thread has one. 16-bit results are rounded into spare
// registers, which frees the accumulators at once, and then leave subtile by subtile, between the
// next tile's k-blocks. No tile may be wider than kWidth.
template <int kWidth = kMaxWidth>
class EpilogueStore {
 public:
  using Target = Destination;

  // `staging` has room for one subtile.
  __device__ EpilogueStore(const Destination& to, uint8_t* staging, int consumer)
      : to_(to), staging_(staging), consumer_(consumer) {}

  // Nothing may be pending.
  __device__ __forceinline__ void Begin(Accumulators& accum, const WarpgroupTile& wg_tile) {
    if (to_.dtype == DType::kF32) StoreFloats<kWidth>(to_, accum, wg_tile);
    // Rounding even then shows the compiler that the old values are dead.
    if (to_.dtype == DType::kF16) {
      Round<gpu::Half>(accum);
    } else {
      Round<gpu::BFloat16>(accum);
    }
    wg_tile_ = wg_tile;
    if (to_.dtype == DType::kF32) wg_tile_.columns = 0;
    done_ = 0;
  }

  __device__ bool pending() const { return done_ < wg_tile_.columns; }

  // How many of the next tile's k-blocks to start before the next Step. The consumers take turns,
  // so that one always feeds the matrix units. The second saves a subtile for the end: it then
  // lags, and has MMAs left to run while the first is between tiles.
  __device__ int NextStepAfter(int k_blocks) const {
    if (!pending()) return k_blocks;
    if (consumer_ == 1 && done_ + kSubtile >= wg_tile_.columns) return k_blocks - 1;
    const int gap = min(k_blocks / (kConsumers * kSubtiles), 2);
    return gap * (done_ / kSubtile * kConsumers + consumer_ + 1);
  }

  // The whole warpgroup stores the next subtile.
  __device__ __forceinline__ void Step() {
    uint8_t* const buffer = staging_;
    if (roomy_) {
      staging_ += kSubtileBytes;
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
    const WarpgroupTile subtile =
        to_.Orient({wg_tile_.matrix, wg_tile_.row, wg_tile_.column + done_, wg_tile_.rows,
                    min(wg_tile_.columns - done_, kSubtile)});
    // TMA would clip a subtile at the matrix's edge, but not at a tile's.
    if (!to_.aligned) {
      Copy<uint16_t>(buffer, subtile);
    } else if (subtile.rows < kSubtile || subtile.columns < kSubtile) {
      Copy<uint4>(buffer, subtile);
    } else if (threadIdx.x % kWarpgroupSize == done_ / kSubtile * kWarpSize) {
      // The warps take turns, as issuing holds one up.
      TmaStore(to_.map, {subtile.column, subtile.row, subtile.matrix}, SharedAddress(buffer));
      CommitStores();
    }
    done_ += kSubtile;
  }

  // After the last tile, this gives each subtile a buffer of its own, so that none waits for the
  // one before. Once both consumers are here, nothing else uses the stages.
  __device__ void StageInPipelineBuffers(uint8_t* stages) {
    NamedSync(1 + kConsumers, kConsumers * kWarpgroupSize);
    staging_ = stages + consumer_ * kSubtiles * kSubtileBytes;
    roomy_ = true;
  }

  // Shared memory must outlive the stores that read it.
  __device__ void Close() { WaitStoresRead(); }

 protected:
  static constexpr int kFragments = kWidth / 16;
  static constexpr int kSubtileFragments = kSubtile / 16;

  template <typename T>
  __device__ __forceinline__ void Round(const Accumulators& accum) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) PackFragment<T>(held_[i], accum, i);
  }

  // The row that this lane names to move fragment i of a subtile that is not transposed.
  __device__ static uint32_t FragmentOffset(int i) {
    const int warp = threadIdx.x % kWarpgroupSize / kWarpSize;
    return SwizzledOffset(16 * warp + LaneIndex() % 16, LaneIndex() / 16) ^ (32 * i);
  }

  template <bool kTransposed>
  __device__ __forceinline__ void Stage(uint32_t buffer) const {
    const int warp = threadIdx.x % kWarpgroupSize / kWarpSize;
    const int lane = LaneIndex();
#pragma unroll
    for (int subtile = 0; subtile < kWidth / kSubtile; ++subtile) {
      if (subtile * kSubtile != done_) continue;
#pragma unroll
      for (int i = 0; i < kSubtileFragments; ++i) {
        const uint32_t offset =
            kTransposed ? SwizzledOffset(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2) +
                              16 * i * kRowBytes
                        : FragmentOffset(i);
        StoreMatrices<kTransposed>(buffer + offset, held_[subtile * kSubtileFragments + i]);
      }
    }
  }

  template <typename Piece>
  __device__ __forceinline__ void Copy(const uint8_t* buffer, const WarpgroupTile& subtile) const {
    constexpr int kPerRow = kRowBytes / sizeof(Piece);
    const int thread = threadIdx.x % kWarpgroupSize;
    const int byte = thread % kPerRow * sizeof(Piece);
    if (byte / 2 >= subtile.columns) return;
    uint16_t* const out = to_.Start<uint16_t>(subtile) + byte / 2;
#pragma unroll 1
    for (int row = thread / kPerRow; row < subtile.rows; row += kWarpgroupSize / kPerRow) {
      *reinterpret_cast<Piece*>(out + int64_t{row} * to_.pitch) =
          *reinterpret_cast<const Piece*>(buffer + SwizzledOffset(row, byte / 16) + byte % 16);
    }
  }

  const Destination& to_;
  uint8_t* staging_;
  int consumer_;
  uint32_t held_[kFragments][4];
  WarpgroupTile wg_tile_ = {.columns = kSubtile};  // At first a subtile of no rows, for a dry run.
  int done_ = 0;                                   // Columns of the warpgroup tile.
  bool roomy_ = false;
};

}  // namespace kernelserve::sm90::gemm
