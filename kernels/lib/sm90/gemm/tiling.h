// How a dense GEMM is cut into tiles, and the counts that follow.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "kernels/core/kernel.h"
#include "kernels/lib/sm90/gemm/work_tile.h"

namespace kernelserve::sm90::gemm {

// A batch of [m,k]·[k,n], as the operator gives it.
struct ProblemShape {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int element_bytes = 2;  // They decide how many values of k make a k-block.
  bool trans_a = false;
  bool trans_b = true;

  int64_t outputs() const { return batch * m * n; }
};

struct Tiling {
  int width = kMaxWidth;
  int cluster_size = 1;
  Multicast multicast = Multicast::kB;
  bool swapped = false;  // The problem's n runs along the rows of A, and its m along those of B.
  int splits = 1;        // The most parts into which k is split; see split_k.cuh.

  int cluster_rows() const { return multicast == Multicast::kB ? cluster_size : 1; }
  int cluster_columns() const { return multicast == Multicast::kA ? cluster_size : 1; }

  // "128x256", then any of "_2x1" (the cluster's tiles), "_swap" and "_split4".
  std::string Name() const {
    std::string name = StrCat(kTileRows, "x", width);
    if (cluster_size > 1) name += StrCat("_", cluster_rows(), "x", cluster_columns());
    if (swapped) name += "_swap";
    if (splits > 1) name += StrCat("_split", splits);
    return name;
  }
};

// What a cost model knows of the device.
struct Capacity {
  int processors;
  int quads;  // Clusters of four that run at once. They cannot straddle the chip's partitions.
  double bytes_per_second;

  int Clusters(int size) const { return size == 4 ? quads : processors / size; }
};

struct TileGrid {
  int64_t rows;       // Of A.
  int64_t columns;    // The rows of B.
  int64_t grid_rows;  // The grid of one matrix, in which each cluster's tiles count as one.
  int64_t grid_columns;
  int64_t k_blocks;
  int64_t split_k_blocks;
  int64_t splits;  // None of them is empty.
  int64_t items;   // Work items, each for one cluster.
  int64_t clusters;

  static TileGrid Of(const ProblemShape& shape, const Tiling& tiling, const Capacity& device) {
    TileGrid grid = {.rows = tiling.swapped ? shape.n : shape.m,
                     .columns = tiling.swapped ? shape.m : shape.n};
    grid.grid_rows = CeilDiv(grid.rows, kTileRows * tiling.cluster_rows());
    grid.grid_columns = CeilDiv(grid.columns, tiling.width * tiling.cluster_columns());
    grid.k_blocks = CeilDiv(shape.k, BlockDepth(shape.element_bytes));
    grid.split_k_blocks = CeilDiv(grid.k_blocks, tiling.splits);
    grid.splits = CeilDiv(grid.k_blocks, grid.split_k_blocks);
    grid.items = grid.splits * shape.batch * grid.grid_rows * grid.grid_columns;
    grid.clusters = std::min<int64_t>(grid.items, device.Clusters(tiling.cluster_size));
    return grid;
  }
};

// The workspace for the f32 partial accumulators of all splits, which is 0 when k is whole.
inline int64_t PartialBytes(const ProblemShape& shape, const TileGrid& grid) {
  return grid.splits == 1 ? 0 : grid.splits * shape.outputs() * int64_t{sizeof(float)};
}

// By a model of an H100, which leaves out any copies of operands and the epilogue.
double ModelSeconds(const ProblemShape& shape, const Tiling& tiling, const Capacity& device);

// Declines a grid that the GEMM or its split-K reduction cannot run.
inline Status CheckGrid(const ProblemShape& shape, const TileGrid& grid) {
  constexpr int64_t kMaxSplitOutputs = int64_t{1} << 30;  // The reduction divides in 32 bits.
  if (grid.clusters == 0) return Decline("the device cannot run a cluster of this size");
  if (grid.items > kMaxExtent) return Decline("it needs at most ", kMaxExtent, " tiles");
  if (grid.splits > 1 && shape.outputs() > kMaxSplitOutputs) {
    return Decline("splitting K needs at most ", kMaxSplitOutputs, " outputs");
  }
  return {};
}

}  // namespace kernelserve::sm90::gemm
