// The Loader of kernel.cuh: the producer warps fill the stages with TMA.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/gemm/kernel.cuh"
#include "kernels/lib/sm90/gemm/operand.cuh"
#include "kernels/lib/sm90/tma.cuh"

namespace kernelserve::sm90::gemm {

// An operand as the loader sees it. A tile's rows arrive in boxes, as many as it needs.
struct TmaOperand {
  CUtensorMap map;
  L2Hint hint;
  int box_rows;  // The depth of a k-block if MN-major.
  Major major;
  int sharers;  // Blocks that need the same rows: 1, or the whole cluster.

  static Result<TmaOperand> Make(const void* data, const OperandLayout& layout, int box_rows,
                                 int sharers, L2Hint hint, Fetch fetch) {
    const bool k_major = layout.major == Major::kK;
    const int depth = BlockDepth(layout.element_bytes);
    // The matrix units would cut an f32 short, which shrinks every term and so biases the sums.
    const bool f32 = layout.element_bytes == 4;
    KS_ASSIGN_OR_RETURN(
        const CUtensorMap map,
        MakeTensorMap(data, f32 ? DType::kF32 : DType::kBF16,
                      {{layout.length(), 1, depth},
                       {layout.lines(), layout.pitch(), k_major ? box_rows : depth},
                       {layout.matrices, layout.lines() * layout.pitch(), 1}},
                      Swizzle::k128, layout.pitch() % (2 * depth) == 0 ? fetch : Fetch::kOneLine,
                      f32 ? Rounding::kToTf32 : Rounding::kNone));
    return TmaOperand{map, hint, box_rows, layout.major, sharers};
  }

  // One K-major matrix of 16-bit gated weights, whose rows arrive in the order of StoredRow. They
  // and `box_rows` are multiples of 16.
  static Result<TmaOperand> MakeGated(const void* data, const OperandLayout& layout, int box_rows,
                                      int sharers, L2Hint hint, Fetch fetch) {
    const int64_t k = layout.k;
    KS_ASSIGN_OR_RETURN(
        const CUtensorMap map,
        MakeTensorMap(data, DType::kBF16,
                      {{k, 1, kBlockK},
                       {8, k, 8},
                       {2, layout.rows / 2 * k, 2},
                       {layout.rows / 16, 8 * k, box_rows / 16}},
                      Swizzle::k128, k % (2 * kBlockK) == 0 ? fetch : Fetch::kOneLine));
    return TmaOperand{map, hint, box_rows, Major::kK, sharers};
  }
};

// The rows of one operand that a tile needs.
struct OperandTile {
  int first_row;
  int rows;
  int matrix;
  int stage_offset;
};

// One warp loads an operand's rows into each of the tile's stages, as kPanels panels of kDepth.
// kGated is for an operand from MakeGated.
template <int kDepth, int kPanels = 1, bool kGated = false, typename Storage>
__device__ __forceinline__ void LoadOperand(const TmaOperand& source, const OperandTile& part,
                                            const WorkTile& tile, const StageLayout& layout,
                                            Storage& shared, PipelineState& state) {
  constexpr int kStep = kPanels * kDepth;
  const uint16_t blocks = (1 << source.sharers) - 1;
  const int box = source.box_rows;
  int loaded = 0;
#pragma unroll 1
  while (loaded < part.rows) loaded += box;  // This is faster than a division.
  // All of these rows land in this block, though the blocks that share them take turns to ask
  // for a box.
  const int rows = WarpUniform(loaded);
  const int first_box = WarpUniform((ClusterRank() & (source.sharers - 1)) * box);
  const int box_step = WarpUniform(source.sharers * box);
  const int first_row = WarpUniform(part.first_row);
  const int matrix = WarpUniform(part.matrix);
  const uint32_t stages = WarpUniform(SharedAddress(shared.stages) + part.stage_offset);
  const int end = WarpUniform((tile.first_k_block + tile.k_blocks) * kStep);
#pragma unroll 1
  for (int k = WarpUniform(tile.first_k_block * kStep); k < end;
       k += kStep, state.Advance(layout)) {
    Barrier& full = shared.full_barriers[state.stage];
    shared.empty_barriers[state.stage].Wait(state.parity ^ 1);
    if (ElectOne()) {
      full.ArriveExpecting(kPanels * rows * kRowBytes);
#pragma unroll 1
      for (int offset = first_box; offset < rows; offset += box_step) {
        const bool k_major = source.major == Major::kK;
        const int row = first_row + offset;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          const int at_k = k + panel * kDepth;
          const uint32_t to =
              stages + state.stage * layout.bytes + panel * kPanelBytes + offset * kRowBytes;
          const auto load = [&]<int kRank>(const int (&from)[kRank]) {
            if (source.sharers > 1) {
              TmaLoadMulticast(to, source.map, from, full, blocks, source.hint);
            } else {
              TmaLoad(to, source.map, from, full, source.hint);
            }
          };
          if constexpr (kGated) {
            load({at_k, 0, 0, row >> 4});
          } else {
            load({k_major ? at_k : row, k_major ? row : at_k, matrix});
          }
        }
      }
    }
    __syncwarp();
  }
}

// kDepth is the BlockDepth of both operands.
template <int kDepth>
struct TmaLoader {
  TmaOperand a;
  TmaOperand b;

  __device__ void Prefetch() const {
    PrefetchMap(a.map);
    PrefetchMap(b.map);
  }

  // Called by each producer warp.
  template <typename Storage>
  __device__ __forceinline__ void Load(int warp, const WorkTile& tile, const StageLayout& layout,
                                       Storage& shared, PipelineState& state) const {
    if (warp == 0) {
      LoadOperand<kDepth>(a, {tile.row, tile.rows, tile.a_matrix, 0}, tile, layout, shared, state);
    } else {
      LoadOperand<kDepth>(b, {tile.column, tile.columns, tile.b_matrix, layout.a_bytes}, tile,
                          layout, shared, state);
    }
  }
};

// One producer warp's walk through the stages of a tile.
template <typename Storage>
struct StageWalk {
  const WorkTile& tile;
  const StageLayout& layout;
  Storage& shared;
  PipelineState& state;

  // Calls fill(k-block, address in the stage, barrier) in the whole warp, once each stage is free.
  // It must arrive at the barrier exactly once.
  template <typename Fill>
  __device__ __forceinline__ void operator()(int stage_offset, Fill fill) const {
    const uint32_t stages = WarpUniform(SharedAddress(shared.stages) + stage_offset);
    const int end = WarpUniform(tile.first_k_block + tile.k_blocks);
#pragma unroll 1
    for (int block = WarpUniform(tile.first_k_block); block < end; ++block, state.Advance(layout)) {
      shared.empty_barriers[state.stage].Wait(state.parity ^ 1);
      fill(block, stages + state.stage * layout.bytes, shared.full_barriers[state.stage]);
      __syncwarp();
    }
  }
};

}  // namespace kernelserve::sm90::gemm
