// Fills the ring's stages with TMA.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/gemm/operand.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/gemm/sm90/pipeline.cuh"

namespace kernelserve::sm90::matmul {

// A factor as the loader sees it. A tile's rows arrive in boxes, as many as it needs.
struct Source {
  CUtensorMap map;
  L2Hint hint;
  int box_rows;  // The depth of a k-block if MN-major.
  Major major;
  int sharers;  // Blocks that need the same rows: 1, or the whole cluster.

  static Result<Source> Make(const void* data, const OperandLayout& layout, int box_rows,
                             int sharers, L2Hint hint, Fetch fetch) {
    const bool k_major = layout.major == Major::kK;
    const int depth = BlockDepth(layout.element_bytes);
    // The matrix units would cut an f32 short, which shrinks every product and so biases the sums.
    const bool f32 = layout.element_bytes == 4;
    KS_ASSIGN_OR_RETURN(
        const CUtensorMap map,
        MakeTensorMap(data, f32 ? DType::kF32 : DType::kBF16,
                      {{layout.length(), 1, depth},
                       {layout.lines(), layout.pitch(), k_major ? box_rows : depth},
                       {layout.matrices, layout.lines() * layout.pitch(), 1}},
                      Swizzle::k128, layout.pitch() % (2 * depth) == 0 ? fetch : Fetch::kOneLine,
                      f32 ? Rounding::kToTf32 : Rounding::kNone));
    return Source{map, hint, box_rows, layout.major, sharers};
  }
};

// The rows of one operand that a tile needs.
struct Slab {
  int first_row;
  int rows;
  int matrix;
  int stage_offset;
};

// One warp loads a slab's part of each of the tile's stages, as kPanels panels of kDepth.
template <int kDepth, int kPanels = 1, typename Storage>
__device__ __forceinline__ void LoadSlab(const Source& source, const Slab& slab, const Tile& tile,
                                         const StageLayout& layout, Storage& shared,
                                         StageCursor& at) {
  constexpr int kStep = kPanels * kDepth;
  const uint16_t blocks = (1 << source.sharers) - 1;
  const int box = source.box_rows;
  int loaded = 0;
#pragma unroll 1
  while (loaded < slab.rows) loaded += box;  // Sooner than a division.
  // All of these land here, though the blocks that share them take turns to ask for a box.
  const int rows = Uniform(loaded);
  const int first_box = Uniform((ClusterRank() & (source.sharers - 1)) * box);
  const int box_step = Uniform(source.sharers * box);
  const int first_row = Uniform(slab.first_row);
  const int matrix = Uniform(slab.matrix);
  const uint32_t ring = Uniform(SharedAddress(shared.ring) + slab.stage_offset);
  const int end = Uniform((tile.first_k_block + tile.k_blocks) * kStep);
#pragma unroll 1
  for (int k = Uniform(tile.first_k_block * kStep); k < end; k += kStep, at.Advance(layout)) {
    Barrier& full = shared.full[at.stage];
    shared.empty[at.stage].Wait(at.parity ^ 1);
    if (ElectOne()) {
      full.ArriveExpecting(kPanels * rows * kRowBytes);
#pragma unroll 1
      for (int offset = first_box; offset < rows; offset += box_step) {
        const bool k_major = source.major == Major::kK;
        const int row = first_row + offset;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          const int at_k = k + panel * kDepth;
          const int from[] = {k_major ? at_k : row, k_major ? row : at_k, matrix};
          const uint32_t to =
              ring + at.stage * layout.bytes + panel * kPanelBytes + offset * kRowBytes;
          if (source.sharers > 1) {
            TmaLoadMulticast(to, source.map, from, full, blocks, source.hint);
          } else {
            TmaLoad(to, source.map, from, full, source.hint);
          }
        }
      }
    }
    __syncwarp();
  }
}

// kDepth is the BlockDepth of both factors.
template <int kDepth>
struct TmaLoader {
  Source left;
  Source right;

  __device__ void Prefetch() const {
    PrefetchMap(left.map);
    PrefetchMap(right.map);
  }

  // Called by each loader warp.
  template <typename Storage>
  __device__ __forceinline__ void Load(int warp, const Tile& tile, const StageLayout& layout,
                                       Storage& shared, StageCursor& at) const {
    if (warp == 0) {
      LoadSlab<kDepth>(left, {tile.row, tile.rows, tile.left_matrix, 0}, tile, layout, shared, at);
    } else {
      LoadSlab<kDepth>(right, {tile.column, tile.columns, tile.right_matrix, layout.left_bytes},
                       tile, layout, shared, at);
    }
  }
};

}  // namespace kernelserve::sm90::matmul
