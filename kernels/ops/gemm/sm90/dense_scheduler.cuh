// Deals the tiles of a batch of equal products out to the clusters in turn.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/lib/sm90/sync.cuh"
#include "kernels/ops/gemm/op.h"
#include "kernels/ops/gemm/sm90/tiling.h"

namespace kernelserve::sm90::matmul {

struct DenseScheduler {
  static constexpr int kLookahead = 4;
  struct Shared {
    __device__ void Init() {}
    __device__ void Close() {}
  };

  struct BatchAxis {
    uint32_t size;
    uint32_t left_stride;  // In matrices.
    uint32_t right_stride;
  };

  int rows;
  int columns;
  int width;
  int cluster_size;
  Share share;
  uint32_t cell_rows;
  uint32_t cell_columns;
  uint32_t band;
  int k_blocks;
  int split_k_blocks;  // Split s of batch i goes to matrix s * batch + i.
  uint32_t batch;
  int batch_rank;
  std::array<BatchAxis, gemm::kMaxBatchRank> batch_axes;
  int items;
  int clusters;

  // Leaves the batch's strides to the caller.
  static DenseScheduler For(const gemm::Params& params, const Tiling& tiling,
                            const TileGrid& grid) {
    constexpr int kBandColumns = 2048;  // About the side of the square that one wave covers.
    DenseScheduler scheduler = {};
    scheduler.rows = grid.rows;
    scheduler.columns = grid.columns;
    scheduler.cluster_size = tiling.cluster_size;
    scheduler.width = tiling.width;
    scheduler.share = tiling.share;
    scheduler.cell_rows = grid.cell_rows;
    scheduler.cell_columns = grid.cell_columns;
    scheduler.band = kBandColumns / tiling.width / tiling.cluster_columns();
    scheduler.k_blocks = grid.k_blocks;
    scheduler.split_k_blocks = grid.split_k_blocks;
    scheduler.batch = params.batch;
    scheduler.batch_rank = params.batch_rank;
    for (int axis = 0; axis < params.batch_rank; ++axis) {
      scheduler.batch_axes[axis].size = params.batch_shape[axis];
    }
    scheduler.items = grid.items;
    scheduler.clusters = grid.clusters;
    return scheduler;
  }

  __device__ int Next(int index, Shared& /*shared*/) const { return index + clusters; }

  __device__ __forceinline__ Tile At(int index) const {
    if (index >= items) return {};
    const uint32_t cells = cell_rows * cell_columns;
    const uint32_t matrix = Quotient(index, cells);
    Cell cell = BandedCell(index - matrix * cells, cell_rows, cell_columns, band);
    if (share == Share::kRight) cell.row = cell.row * cluster_size + ClusterRank();
    if (share == Share::kLeft) cell.column = cell.column * cluster_size + ClusterRank();
    Tile tile = {.row = cell.row * kTileRows, .column = cell.column * width};
    tile.rows = max(min(rows - tile.row, kTileRows), 0);
    tile.columns = max(min(columns - tile.column, width), 0);
    tile.out_matrix = matrix;
    if (matrix > 0) Locate(tile);
    tile.k_blocks = min(k_blocks - tile.first_k_block, split_k_blocks);
    return tile;
  }

 private:
  // Finds the split and the factors of tile.out_matrix.
  __device__ void Locate(Tile& tile) const {
    tile.first_k_block = tile.out_matrix / batch * split_k_blocks;
    uint32_t rest = tile.out_matrix % batch;
#pragma unroll 1
    for (int axis = batch_rank - 1; axis >= 0; --axis) {
      const BatchAxis& along = batch_axes[axis];
      tile.left_matrix += rest % along.size * along.left_stride;
      tile.right_matrix += rest % along.size * along.right_stride;
      rest /= along.size;
    }
  }
};

}  // namespace kernelserve::sm90::matmul
