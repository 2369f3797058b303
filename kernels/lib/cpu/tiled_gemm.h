// GEMMs on the CPU, one output tile per task, from operands of any dtype and layout.
// The scratch memory depends on the number of threads, and not on the size of the problem.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "kernels/core/kernel.h"
#include "kernels/lib/cpu/blas.h"

namespace kernelserve {

struct IndexRange {
  int64_t first = 0;
  int64_t count = 0;
};

// An operand is read as lines of k values: the rows of a, or the columns of b.
// It gives a block of them as an f32 [lines.count, depth.count] matrix, in `buffer` if need be.
using GemmOperand = std::function<MatrixView(IndexRange lines, IndexRange depth, float* buffer)>;

// Value l of line i is element offset + i * line_stride + l * depth_stride. One stride must be 1.
// The dtype is f32, f16 or bf16. Two bf16 operands are multiplied as they are, where that is
// faster.
GemmOperand DenseOperand(const void* data, DType dtype, int64_t offset, int64_t line_stride,
                         int64_t depth_stride);

class TiledGemm {
 public:
  // The most rows, and the most columns, of a tile.
  static constexpr int64_t kTile = 256;

  // Tile number `index` along an axis of `size`.
  static IndexRange TileRange(int64_t index, int64_t size) {
    return {index * kTile, std::min(kTile, size - index * kTile)};
  }

  // Sizes the scratch memory for up to `max_tiles` tiles of [m,k]·[k,n] GEMMs. It takes fewer
  // threads where that keeps it within `workspace_limit`.
  TiledGemm(int64_t m, int64_t n, int64_t k, int64_t max_tiles, int64_t workspace_limit);

  // For tiles of any size whose operands are both dense bf16. It has no room to convert them.
  static TiledGemm ForBf16(int64_t rows, int64_t columns, int64_t k, int64_t max_tiles,
                           int64_t workspace_limit);

  int64_t workspace_bytes() const { return workers_ * worker_floats() * int64_t{sizeof(float)}; }

  // For Plan::estimated_seconds.
  double EstimateSeconds(const Cost& cost, const DeviceInfo& device) const;

  // Runs body(tile, scratch) for each tile in [0, tiles), in parallel.
  void ForEachTile(int64_t tiles, void* workspace,
                   const std::function<void(int64_t tile, float* scratch)>& body) const;

  // One tile's dense [rows.count, columns.count] sums, which lie in `scratch`.
  float* Accumulate(const GemmOperand& a, IndexRange rows, const GemmOperand& b, IndexRange columns,
                    float* scratch) const;

 private:
  TiledGemm(int64_t k, int64_t a_floats, int64_t b_floats, int64_t accum_floats, int64_t max_tiles,
            int64_t workspace_limit);

  int64_t worker_floats() const { return a_floats_ + b_floats_ + accum_floats_; }

  int64_t k_;
  int64_t a_floats_;
  int64_t b_floats_;
  int64_t accum_floats_;
  int64_t workers_;
};

}  // namespace kernelserve
