// The Scheduler of kernel.cuh for a batch of equal GEMMs. It deals their tiles out to the clusters
// in turn.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/lib/sm90/gemm/tiling.h"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::sm90::gemm {

struct DenseScheduler {
  static constexpr int kLookahead = 4;
  struct Shared {
    __device__ void Init() {}
    __device__ void Close() {}
  };

  struct BatchAxis {
    uint32_t size;
    uint32_t a_stride;  // In matrices.
    uint32_t b_stride;
  };

  int rows;
  int columns;
  int width;
  int cluster_size;
  Multicast multicast;
  uint32_t grid_rows;
  uint32_t grid_columns;
  uint32_t band;
  int k_blocks;
  int split_k_blocks;  // Split s of batch i goes to matrix s * batch + i.
  uint32_t batch;
  int batch_rank;
  std::array<BatchAxis, kMaxRank - 2> batch_axes;
  int items;
  int clusters;

  // For one matrix. The caller describes a batch of more in batch_rank and batch_axes.
  static DenseScheduler For(const ProblemShape& shape, const Tiling& tiling, const TileGrid& grid) {
    constexpr int kBandColumns = 2048;  // About the side of the square that one wave covers.
    DenseScheduler scheduler = {};
    scheduler.rows = grid.rows;
    scheduler.columns = grid.columns;
    scheduler.cluster_size = tiling.cluster_size;
    scheduler.width = tiling.width;
    scheduler.multicast = tiling.multicast;
    scheduler.grid_rows = grid.grid_rows;
    scheduler.grid_columns = grid.grid_columns;
    scheduler.band = kBandColumns / tiling.width / tiling.cluster_columns();
    scheduler.k_blocks = grid.k_blocks;
    scheduler.split_k_blocks = grid.split_k_blocks;
    scheduler.batch = shape.batch;
    scheduler.batch_rank = 1;
    scheduler.batch_axes[0].size = 1;
    scheduler.items = grid.items;
    scheduler.clusters = grid.clusters;
    return scheduler;
  }

  __device__ int Next(int index, Shared& /*shared*/) const { return index + clusters; }

  __device__ __forceinline__ WorkTile At(int index) const {
    if (index >= items) return {};
    const uint32_t grid_tiles = grid_rows * grid_columns;
    const uint32_t matrix = Quotient(index, grid_tiles);
    TileCoord coord = Rasterize(index - matrix * grid_tiles, grid_rows, grid_columns, band);
    if (multicast == Multicast::kB) coord.row = coord.row * cluster_size + ClusterRank();
    if (multicast == Multicast::kA) coord.column = coord.column * cluster_size + ClusterRank();
    WorkTile tile = {.row = coord.row * kTileRows, .column = coord.column * width};
    tile.rows = max(min(rows - tile.row, kTileRows), 0);
    tile.columns = max(min(columns - tile.column, width), 0);
    tile.out_matrix = matrix;
    if (matrix > 0) Locate(tile);
    tile.k_blocks = min(k_blocks - tile.first_k_block, split_k_blocks);
    return tile;
  }

 private:
  // Finds the split and the operands of tile.out_matrix.
  __device__ void Locate(WorkTile& tile) const {
    tile.first_k_block = tile.out_matrix / batch * split_k_blocks;
    uint32_t rest = tile.out_matrix % batch;
#pragma unroll 1
    for (int axis = batch_rank - 1; axis >= 0; --axis) {
      const BatchAxis& along = batch_axes[axis];
      tile.a_matrix += rest % along.size * along.a_stride;
      tile.b_matrix += rest % along.size * along.b_stride;
      rest /= along.size;
    }
  }
};

}  // namespace kernelserve::sm90::gemm
