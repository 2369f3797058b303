// The loader that gathers a tile's rows of x where they lie, beside gated weights.
#pragma once

#include <cstdint>

#include "kernels/lib/mxfp8/sm90/loader.cuh"
#include "kernels/lib/sm90/copy_async.cuh"
#include "kernels/lib/sm90/gemm/mma.cuh"

namespace kernelserve::sm90::gemm {

// TMA would need a request for each row, so the lanes copy: eight take a row, and a warp
// four rows in each pass. One warp could not keep up with the widest tiles, so both take runs in
// turn.
template <bool kScaled, int kPanels>
struct GatherLoader {
  using Weights = WeightLoader<kScaled, true, kPanels>;

  Weights weights;
  const uint8_t* x;
  const int* x_rows;   // For each column of the GEMM.
  uint32_t row_bytes;  // A multiple of 16.

  __device__ void Prefetch() const { weights.Prefetch(); }

  template <typename Storage>
  __device__ __forceinline__ void Load(int warp, const WorkTile& tile, const StageLayout& layout,
                                       Storage& shared, PipelineState& state) const {
    const int row = WarpUniform(tile.row);
    const int matrix = WarpUniform(tile.a_matrix);
    const int columns = WarpUniform(tile.columns);
    const int first_column = warp * kWarpSize;
    int rows[kRuns];  // Each is held by one of the lanes that copy it; -1 past the tile.
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = first_column + run * kRunStride + LaneIndex() % kRowLanes * kPassRows +
                         LaneIndex() / kRowLanes;
      rows[run] = column < columns ? x_rows[tile.column + column] : -1;
    }
    const StageWalk<Storage> walk = {tile, layout, shared, state};
    walk(0, [&](int block, uint32_t stage, Barrier& full) {
      // These bytes may land before they are announced, as the phase still waits for this warp.
      if (warp == 0 && ElectOne()) weights.Request(matrix, row, block, stage, full);
      const uint32_t to = stage + layout.a_bytes + first_column * kRowBytes;
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        CopyPanel(rows, columns - first_column, block * kPanels + panel, to + panel * kPanelBytes);
      }
      HoldForCopies(full);
      __syncwarp();
      if (ElectOne()) full.ArriveExpecting(warp == 0 ? Weights::kStageBytes : 0);
    });
  }

 private:
  static constexpr int kRunStride = kProducerWarps * kWarpSize;
  static constexpr int kRuns = kWidest<kPanels> / kRunStride;
  static constexpr int kRowLanes = kRowBytes / 16;
  static constexpr int kPassRows = kWarpSize / kRowLanes;

  __device__ __forceinline__ void CopyPanel(const int (&rows)[kRuns], int columns, uint32_t panel,
                                            uint32_t to) const {
    const int chunk = LaneIndex() % kRowLanes;
    const uint32_t offset = panel * kRowBytes + chunk * 16;
    const bool inside = offset < row_bytes;  // Zeros follow the end of k.
    const uint8_t* from = x + (inside ? offset : 0);
    asm("" : "+l"(from));  // Or each copy would load x and add it again.
    const uint32_t first = to + SwizzledOffset(LaneIndex() / kRowLanes, chunk);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run * kRunStride >= columns) return;
      int own[kRowLanes];
#pragma unroll
      for (int pass = 0; pass < kRowLanes; ++pass)
        own[pass] = __shfl_sync(~0U, rows[run], pass, kRowLanes);
#pragma unroll
      for (int pass = 0; pass < kRowLanes; ++pass) {
        // Four rows down flips bits of the address, and the swizzle repeats every eight.
        const uint32_t place = (first ^ SwizzledOffset(pass % 2 * kPassRows, 0)) +
                               (run * kRunStride + pass / 2 * 8) * kRowBytes;
        const uint8_t* const source = from + uint64_t{static_cast<uint32_t>(own[pass])} * row_bytes;
        if (own[pass] >= 0) CopyAsync(place, source, inside ? 16 : 0);
      }
    }
  }
};

// The dispatcher M for stages that GatherLoader fills. Unlike TMA's, its writes need a fence
// before the matrix units read them, and only the consumers know when they have landed.
template <typename M>
struct AfterGather : M {
  template <typename Loop>
  __device__ __forceinline__ static void DispatchMma(int mma_index, Loop& loop) {
    auto fenced = [&](auto mma) __attribute__((always_inline)) {
      loop([=](Accumulators& accum, uint32_t a, uint32_t b, bool accumulate)
               __attribute__((always_inline)) {
                 FenceSharedForAsync();
                 mma(accum, a, b, accumulate);
               });
    };
    M::DispatchMma(mma_index, fenced);
  }
};

}  // namespace kernelserve::sm90::gemm
