// The parts that make the Hopper product sum over an expert's rows. Its left operand is d_out and
// its right is x, both MN-major. A Tile's left_matrix is the expert's first row, and its
// right_matrix is the number of rows.
#pragma once

#include "kernels/ops/gemm/sm90/loader.cuh"
#include "kernels/ops/gemm/sm90/multiply.cuh"
#include "kernels/ops/grouped_gemm/sm90/grouped_scheduler.cuh"

namespace kernelserve::sm90::matmul {

// Every expert has the same tiles, and only their depth differs.
struct WgradScheduler : GroupedScheduler {
  int k;
  uint32_t cell_columns;

  __device__ __forceinline__ Tile At(int index) const {
    const uint32_t cells = cell_rows * cell_columns;
    const int group = Quotient(index, cells);
    if (group >= table.groups) return {};
    // Bad sizes leave the table with no rows, and its other entries unfit to read.
    const bool has_rows = table.rows() > 0;
    const int first = has_rows ? table.starts[group].row : 0;
    const int depth = has_rows ? table.starts[group + 1].row - first : 0;
    const Cell cell = BandedCell(index - group * cells, cell_rows, cell_columns, band);
    const int row = (paired ? 2 * cell.row + ClusterRank() : cell.row) * kTileRows;
    const int column = cell.column * kMaxWidth;
    return {.row = row,
            .column = column,
            .rows = max(min(n - row, kTileRows), 0),
            .columns = min(k - column, kMaxWidth),
            .left_matrix = first,
            .right_matrix = depth,
            .out_matrix = group,
            .k_blocks = max(CeilDiv(depth, kBlockK), 1)};  // An empty expert multiplies zeros.
  }
};

// An expert's last k-block must not take in the next expert's rows, and TMA gives zeros only
// outside a tensor. So a factor is mapped as every window of kBlockK consecutive rows, and a short
// k-block starts before its window does. Its zeros then come first, in both factors.
struct WindowLoader {
  CUtensorMap left;
  CUtensorMap right;
  int sharers;  // Of the right operand.

  static Result<CUtensorMap> Map(const void* data, const OperandLayout& layout) {
    return MakeTensorMap(data, DType::kBF16,
                         {{layout.rows, 1, kSquare},
                          {kBlockK, layout.pitch(), kBlockK},
                          {layout.k, layout.pitch(), 1}});
  }

  __device__ void Prefetch() const {
    PrefetchMap(left);
    PrefetchMap(right);
  }

  template <typename Storage>
  __device__ __forceinline__ void Load(int warp, const Tile& tile, const StageLayout& layout,
                                       Storage& shared, StageCursor& at) const {
    const CUtensorMap& map = warp == 0 ? left : right;
    const int blocks = warp == 0 ? 1 : sharers;
    const int first = Uniform(warp == 0 ? tile.row : tile.column);
    const int width = Uniform(RoundUp(warp == 0 ? tile.rows : tile.columns, kSquare));
    const uint32_t ring = SharedAddress(shared.ring) + (warp == 0 ? 0 : layout.left_bytes);
    const int end = Uniform(tile.left_matrix + tile.right_matrix);
    int row = Uniform(tile.left_matrix);
#pragma unroll 1
    do {
      Barrier& full = shared.full[at.stage];
      shared.empty[at.stage].Wait(at.parity ^ 1);
      if (ElectOne()) {
        full.ArriveExpecting(width * kRowBytes);
#pragma unroll 1
        for (int i = (ClusterRank() & (blocks - 1)) * kSquare; i < width; i += blocks * kSquare) {
          const int from[] = {first + i, min(end - row - kBlockK, 0), row};
          const uint32_t to = ring + at.stage * layout.bytes + i * kRowBytes;
          if (blocks > 1) {
            TmaLoadMulticast(to, map, from, full, (1 << blocks) - 1);
          } else {
            TmaLoad(to, map, from, full);
          }
        }
      }
      __syncwarp();
      at.Advance(layout);
    } while ((row += kBlockK) < end);
  }
};

// Only the greatest width, which layers of any size fill.
struct WgradMultiplier {
  bool f16;

  __device__ int Choose(int columns) const { return columns > 0 ? f16 : kNothing; }

  template <typename Loop>
  __device__ __forceinline__ static void With(int choice, Loop& loop) {
    if (choice == kNothing) return loop(NoProduct());
    if (choice == 1) return loop(BlockProduct<gpu::Half, Major::kMN, Major::kMN, kMaxWidth>());
    loop(BlockProduct<gpu::BFloat16, Major::kMN, Major::kMN, kMaxWidth>());
  }

  static constexpr int kNothing = 2;
};

}  // namespace kernelserve::sm90::matmul
