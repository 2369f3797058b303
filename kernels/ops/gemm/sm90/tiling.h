// How gemm.sm90 cuts a problem into tiles, and the model that chooses.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/core/kernel.h"
#include "kernels/ops/gemm/op.h"
#include "kernels/ops/gemm/sm90/work.h"

namespace kernelserve::sm90::matmul {

struct Tiling {
  int width = kMaxWidth;
  int cluster_size = 1;
  Share share = Share::kRight;
  bool swapped = false;  // b is the left operand, and a the right.
  int splits = 1;        // Of k, at most. Their f32 sums are added by a second kernel.

  // "128x256", then any of "_2x1" (the cluster's tiles), "_swap" and "_split4".
  std::string Name() const;

  int cluster_rows() const { return share == Share::kRight ? cluster_size : 1; }
  int cluster_columns() const { return share == Share::kLeft ? cluster_size : 1; }
};

// What the model knows of the device.
struct Capacity {
  int processors;
  int quads;  // Clusters of four that run at once. They cannot straddle the chip's partitions.
  double bytes_per_second;

  int Clusters(int size) const { return size == 4 ? quads : processors / size; }
};

// The counts that follow from a tiling.
struct TileGrid {
  int64_t rows;     // Of the left operand.
  int64_t columns;  // Rows of the right operand.
  int64_t cell_rows;
  int64_t cell_columns;
  int64_t k_blocks;
  int64_t split_k_blocks;
  int64_t splits;  // None is empty.
  int64_t items;
  int64_t clusters;

  static TileGrid Of(const gemm::Params& params, const Tiling& tiling, const Capacity& device);
};

// The f32 sums of all splits; 0 when k is whole.
int64_t PartialBytes(const gemm::Params& params, const TileGrid& grid);

// For Kernel::configs.
std::vector<std::string> TilingNames();

// The tiling that options.config names, or else the fastest by the model. The layouts of f32
// factors may overrule a name's `swapped`.
Tiling ChooseTiling(const gemm::Params& params, const Capacity& device, const PlanOptions& options);

// Whether the problem is of a kind on which this kernel matches or beats cuBLASLt.
bool RivalsLibrary(const gemm::Params& params, int processors);

double ModelSeconds(const gemm::Params& params, const Tiling& tiling, const Capacity& device);

}  // namespace kernelserve::sm90::matmul
