// The parts that make the Hopper GEMM sum over an expert's rows. Its operand A is d_out and B is x,
// both MN-major. A WorkTile's a_matrix is the expert's first row, and its b_matrix is the number of
// rows.
#pragma once

#include "kernels/lib/grouped/sm90/scheduler.cuh"
#include "kernels/lib/sm90/gemm/loader.cuh"
#include "kernels/lib/sm90/gemm/mma.cuh"

namespace kernelserve::sm90::matmul {

// Every expert has the same tiles, and only their depth differs.
struct WgradScheduler : GroupedScheduler {
  int k;
  uint32_t grid_columns;

  __device__ __forceinline__ WorkTile At(int index) const {
    const uint32_t grid_tiles = grid_rows * grid_columns;
    const int group = Quotient(index, grid_tiles);
    if (group >= table.groups) return {};
    // Bad sizes leave the table with no rows, and its other entries unfit to read.
    const bool has_rows = table.rows() > 0;
    const int first = has_rows ? table.starts[group].row : 0;
    const int depth = has_rows ? table.starts[group + 1].row - first : 0;
    const TileCoord coord = Rasterize(index - group * grid_tiles, grid_rows, grid_columns, band);
    const int row = (paired ? 2 * coord.row + ClusterRank() : coord.row) * kTileRows;
    const int column = coord.column * kMaxWidth;
    return {.row = row,
            .column = column,
            .rows = max(min(n - row, kTileRows), 0),
            .columns = min(k - column, kMaxWidth),
            .a_matrix = first,
            .b_matrix = depth,
            .out_matrix = group,
            .k_blocks = max(CeilDiv(depth, kBlockK), 1)};  // An empty expert multiplies zeros.
  }
};

// An expert's last k-block must not take in the next expert's rows, and TMA gives zeros only
// outside a tensor. So an operand is mapped as every window of kBlockK consecutive rows, and a
// short k-block starts before its window does. Its zeros then come first, in both operands.
struct WindowLoader {
  CUtensorMap a;
  CUtensorMap b;
  int sharers;  // Of B.

  static Result<CUtensorMap> Map(const void* data, const OperandLayout& layout) {
    return MakeTensorMap(data, DType::kBF16,
                         {{layout.rows, 1, kSubtile},
                          {kBlockK, layout.pitch(), kBlockK},
                          {layout.k, layout.pitch(), 1}});
  }

  __device__ void Prefetch() const {
    PrefetchMap(a);
    PrefetchMap(b);
  }

  template <typename Storage>
  __device__ __forceinline__ void Load(int warp, const WorkTile& tile, const StageLayout& layout,
                                       Storage& shared, PipelineState& state) const {
    const CUtensorMap& map = warp == 0 ? a : b;
    const int blocks = warp == 0 ? 1 : sharers;
    const int first = WarpUniform(warp == 0 ? tile.row : tile.column);
    const int width = WarpUniform(RoundUp(warp == 0 ? tile.rows : tile.columns, kSubtile));
    const uint32_t stages = SharedAddress(shared.stages) + (warp == 0 ? 0 : layout.a_bytes);
    const int end = WarpUniform(tile.a_matrix + tile.b_matrix);
    int row = WarpUniform(tile.a_matrix);
#pragma unroll 1
    do {
      Barrier& full = shared.full_barriers[state.stage];
      shared.empty_barriers[state.stage].Wait(state.parity ^ 1);
      if (ElectOne()) {
        full.ArriveExpecting(width * kRowBytes);
#pragma unroll 1
        for (int i = (ClusterRank() & (blocks - 1)) * kSubtile; i < width; i += blocks * kSubtile) {
          const int from[] = {first + i, min(end - row - kBlockK, 0), row};
          const uint32_t to = stages + state.stage * layout.bytes + i * kRowBytes;
          if (blocks > 1) {
            TmaLoadMulticast(to, map, from, full, (1 << blocks) - 1);
          } else {
            TmaLoad(to, map, from, full);
          }
        }
      }
      __syncwarp();
      state.Advance(layout);
    } while ((row += kBlockK) < end);
  }
};

// Only the greatest width, which layers of any size fill.
struct WgradDispatcher {
  bool f16;

  __device__ int MmaIndex(int columns) const { return columns > 0 ? f16 : kNothing; }

  template <typename Loop>
  __device__ __forceinline__ static void DispatchMma(int mma_index, Loop& loop) {
    if (mma_index == kNothing) return loop(NoMma());
    if (mma_index == 1) return loop(SmemMma<gpu::Half, Major::kMN, Major::kMN, kMaxWidth>());
    loop(SmemMma<gpu::BFloat16, Major::kMN, Major::kMN, kMaxWidth>());
  }

  static constexpr int kNothing = 2;
};

}  // namespace kernelserve::sm90::matmul
