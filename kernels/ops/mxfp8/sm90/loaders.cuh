// The two sides of a PairedLoader, for weights that may be MXFP8.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/loader.cuh"
#include "kernels/ops/gemm/sm90/paired_loader.cuh"
#include "kernels/ops/mxfp8/sm90/weights.h"

namespace kernelserve::sm90::matmul {

// Loads a tile's rows in the order of StoredRow, and if kScaled their packed scales. Otherwise the
// weights are 16-bit.
template <bool kScaled, bool kGated>
struct WeightLoader {
  static constexpr int kDepth = kScaled ? kScaledDepth : kBlockK;
  static constexpr int kStageBytes = kTileRows * kRowBytes + (kScaled ? kTileScales : 0);

  CUtensorMap map;
  const uint8_t* scales;
  L2Hint hint;
  int row_tiles;  // Of one matrix.
  int k_blocks;

  // Gated weights have a multiple of 16 rows.
  static Result<WeightLoader> Make(const void* data, const void* scales, const mxfp8::Layout& w,
                                   bool read_once) {
    constexpr DType kDType = kScaled ? DType::kU8 : DType::kBF16;
    const MapAxis depth = {w.k, 1, kDepth};
    const MapAxis matrices = {w.matrices, w.rows * w.k, 1};
    const Fetch fetch = w.k % (2 * kDepth) == 0 ? Fetch::kTwoLines : Fetch::kOneLine;
    const auto make = [&](std::initializer_list<MapAxis> axes) {
      return MakeTensorMap(data, kDType, axes, Swizzle::k128, fetch);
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
        static_cast<int>(CeilDiv(w.rows, kTileRows)), static_cast<int>(CeilDiv(w.k, kDepth))};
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
      BulkLoad(to + kTileRows * kRowBytes, scales + tile * kTileScales, kTileScales, full, hint);
    }
  }

  template <typename Walk>
  __device__ __forceinline__ void Load(const Walk& walk) const {
    const int row = Uniform(walk.tile.row);
    const int matrix = Uniform(walk.tile.left_matrix);
    const bool idle = Uniform(walk.tile.rows) == 0;  // Then it has no scales to read.
    walk(0, [&](int block, uint32_t to, Barrier& full) {
      if (!ElectOne()) return;
      full.ArriveExpecting(idle ? 0 : kStageBytes);
      if (!idle) Request(matrix, row, block, to, full);
    });
  }
};

// Loads bf16 rows of x as two panels. In a pair of blocks, each asks for one panel for both.
struct PanelLoader {
  Source source;

  static Result<PanelLoader> Make(const void* x, int64_t rows, int64_t k, int width, int sharers) {
    // A box must divide kPanelStep. Small ones waste less on an expert of few rows.
    const int box_rows = width <= kCoarseWidthStep ? kWidthStep : kPanelStep;
    KS_ASSIGN_OR_RETURN(const Source source,
                        Source::Make(x, {Major::kK, rows, k}, box_rows, sharers, L2Hint::kNormal,
                                     Fetch::kTwoLines));
    return PanelLoader{source};
  }

  __device__ void Prefetch() const { PrefetchMap(source.map); }

  template <typename Walk>
  __device__ __forceinline__ void Load(const Walk& walk) const {
    constexpr uint16_t kBothBlocks = 0b11;
    const int first_row = Uniform(walk.tile.column);
    const int rows = Uniform((walk.tile.columns + source.box_rows - 1) & -source.box_rows);
    const int first_panel = Uniform(ClusterRank() & (source.sharers - 1));
    walk(walk.layout.left_bytes, [&](int block, uint32_t panels, Barrier& full) {
      if (!ElectOne()) return;
      full.ArriveExpecting(2 * rows * kRowBytes);
#pragma unroll 1
      for (int panel = first_panel; panel < 2; panel += source.sharers) {
#pragma unroll 1
        for (int row = 0; row < rows; row += source.box_rows) {
          const int from[] = {block * kScaledDepth + panel * kBlockK, first_row + row, 0};
          const uint32_t to = panels + panel * PanelBytes(rows) + row * kRowBytes;
          if (source.sharers > 1) {
            TmaLoadMulticast(to, source.map, from, full, kBothBlocks);
          } else {
            TmaLoad(to, source.map, from, full);
          }
        }
      }
    });
  }
};

}  // namespace kernelserve::sm90::matmul
