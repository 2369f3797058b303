// The Hopper GEMM's Loader for weights that may be MXFP8.
#pragma once

#include <cstdint>

#include "kernels/lib/mxfp8/sm90/weights.h"
#include "kernels/lib/sm90/gemm/loader.cuh"

namespace kernelserve::sm90::gemm {

// Loads a tile's rows in the order of StoredRow, and if kScaled their packed scales. Otherwise the
// weights are 16-bit, and there is one panel.
template <bool kScaled, bool kGated, int kPanels>
struct WeightLoader {
  static constexpr int kDepth = kPanels * kBlockK;
  static constexpr int kLineBytes = kScaled ? kDepth : kRowBytes;
  static constexpr int kScaleBytes = kScaled ? kPanels * kTileScales : 0;
  static constexpr int kStageBytes = kTileRows * kLineBytes + kScaleBytes;

  CUtensorMap map;
  const uint8_t* scales;
  L2Hint hint;
  int row_tiles;  // Of one matrix.
  int k_blocks;   // For which there are scales.

  // Gated weights have a multiple of 16 rows.
  static Result<WeightLoader> Make(const void* data, const void* scales, const mxfp8::Layout& w,
                                   bool read_once) {
    constexpr DType kDType = kScaled ? DType::kU8 : DType::kBF16;
    const MapAxis depth = {w.k, 1, kDepth};
    const MapAxis matrices = {w.matrices, w.rows * w.k, 1};
    const Fetch fetch = w.k * SizeOf(kDType) % 256 == 0 ? Fetch::kTwoLines : Fetch::kOneLine;
    const auto make = [&](std::initializer_list<MapAxis> axes) {
      return MakeTensorMap(data, kDType, axes, static_cast<Swizzle>(kLineBytes), fetch);
    };
    KS_ASSIGN_OR_RETURN(const CUtensorMap map,
                        kGated ? make({depth,
                                       {8, w.k, 8},
                                       {2, w.rows / 2 * w.k, 2},
                                       {w.rows / 16, 8 * w.k, kTileRows / 16},
                                       matrices})
                               : make({depth, {w.rows, w.k, kTileRows}, matrices}));
    return WeightLoader{
        map, static_cast<const uint8_t*>(scales), read_once ? L2Hint::kEvictFirst : L2Hint::kNormal,
        static_cast<int>(CeilDiv(w.rows, kTileRows)), static_cast<int>(PackedPanels(w) / kPanels)};
  }

  __device__ void Prefetch() const { PrefetchMap(map); }

  // By one thread, for the tile that starts at `row`. It brings kStageBytes.
  __device__ __forceinline__ void Request(int matrix, int row, int block, uint32_t to,
                                          Barrier& full) const {
    if constexpr (kGated) {
      TmaLoad(to, map, {block * kDepth, 0, 0, row / 16, matrix}, full, hint);
    } else {
      TmaLoad(to, map, {block * kDepth, row, matrix}, full, hint);
    }
    if constexpr (kScaled) {
      const int64_t tile = (int64_t{matrix} * row_tiles + row / kTileRows) * k_blocks + block;
      BulkLoad(to + kTileRows * kLineBytes, scales + tile * kScaleBytes, kScaleBytes, full, hint);
    }
  }

  template <typename Walk>
  __device__ __forceinline__ void Load(const Walk& walk) const {
    const int row = WarpUniform(walk.tile.row);
    const int matrix = WarpUniform(walk.tile.a_matrix);
    const bool idle = WarpUniform(walk.tile.rows) == 0;  // Then it has no scales to read.
    walk(0, [&](int block, uint32_t to, Barrier& full) {
      if (!ElectOne()) return;
      full.ArriveExpecting(idle ? 0 : kStageBytes);
      if (!idle) Request(matrix, row, block, to, full);
    });
  }
};

// Loads MXFP8 weights as A, and bf16 rows of x as B.
template <int kPanels>
struct ScaledLoader {
  WeightLoader<true, false, kPanels> weights;
  TmaOperand x;

  __device__ void Prefetch() const {
    weights.Prefetch();
    PrefetchMap(x.map);
  }

  template <typename Storage>
  __device__ __forceinline__ void Load(int warp, const WorkTile& tile, const StageLayout& layout,
                                       Storage& shared, PipelineState& state) const {
    if (warp == 0) {
      weights.Load(StageWalk<Storage>{tile, layout, shared, state});
    } else {
      LoadOperand<kBlockK, kPanels>(x, {tile.column, tile.columns, 0, layout.a_bytes}, tile, layout,
                                    shared, state);
    }
  }
};

}  // namespace kernelserve::sm90::gemm
