// Fills the ring's stages with TMA.
#pragma once

#include <cstdint>

#include "kernels/backends/sm90/tma.cuh"
#include "kernels/backends/sm90/wgmma.cuh"
#include "kernels/ops/gemm/sm90/factor.cuh"
#include "kernels/ops/gemm/sm90/pipeline.cuh"

namespace kernelserve::sm90::matmul {

// A factor as the loader sees it. A tile's rows arrive in boxes, as many as it needs.
struct Source {
  CUtensorMap map;
  L2Hint hint;
  int box_rows;  // A multiple of 8, and kSquare if MN-major.
  Major major;
  bool shared;

  static Result<Source> Make(const void* data, const FactorLayout& layout, int box_rows,
                             bool shared, L2Hint hint) {
    const bool k_major = layout.major == Major::kK;
    KS_ASSIGN_OR_RETURN(
        const CUtensorMap map,
        MakeTensorMap(data, DType::kBF16,
                      {{layout.length(), 1, kSquare},
                       {layout.lines(), layout.pitch(), k_major ? box_rows : kBlockK},
                       {layout.matrices, layout.lines() * layout.pitch(), 1}}));
    return Source{map, hint, box_rows, layout.major, shared};
  }
};

// One operand's loads for one tile.
class TileLoads {
 public:
  __device__ TileLoads(const Source& source, int first_row, int rows, int matrix)
      : source_(source),
        first_row_(first_row),
        rows_(RoundUp(static_cast<uint32_t>(rows), static_cast<uint32_t>(source.box_rows))),
        matrix_(matrix) {}

  // What lands in this block, whichever block asks for it.
  __device__ uint32_t bytes() const { return rows_ * kRowBytes; }

  __device__ void Issue(uint32_t stage, int k, Barrier& done) const {
    constexpr uint16_t kBothBlocks = 0b11;
    const int box = source_.box_rows;
    const bool k_major = source_.major == Major::kK;
#pragma unroll 1
    for (int offset = source_.shared ? ClusterRank() * box : 0; offset < rows_;
         offset += source_.shared ? 2 * box : box) {
      const int row = first_row_ + offset;
      const int at[] = {k_major ? k : row, k_major ? row : k, matrix_};
      const uint32_t to = stage + offset * kRowBytes;
      if (source_.shared) {
        TmaLoadMulticast(to, source_.map, at, done, kBothBlocks, source_.hint);
      } else {
        TmaLoad(to, source_.map, at, done, source_.hint);
      }
    }
  }

 private:
  const Source& source_;
  int first_row_;
  int rows_;
  int matrix_;
};

struct TmaLoader {
  Source left;
  Source right;

  __device__ void Prefetch() const {
    PrefetchMap(left.map);
    PrefetchMap(right.map);
  }

  // Run by one thread.
  template <typename Storage>
  __device__ void Load(const Tile& tile, const StageLayout& layout, Storage& shared,
                       StageCursor& at) const {
    const TileLoads lefts(left, tile.row, tile.rows, tile.left_matrix);
    const TileLoads rights(right, tile.column, tile.columns, tile.right_matrix);
#pragma unroll 1
    for (int block = 0; block < tile.k_blocks; ++block, at.Advance(layout)) {
      const uint32_t stage = SharedAddress(shared.ring) + at.stage * layout.bytes;
      const int k = (tile.first_k_block + block) * kBlockK;
      Barrier& full = shared.full[at.stage];
      shared.empty[at.stage].Wait(at.parity ^ 1);
      full.ArriveExpecting(lefts.bytes() + rights.bytes());
      lefts.Issue(stage, k, full);
      rights.Issue(stage + layout.left_bytes, k, full);
    }
  }
};

}  // namespace kernelserve::sm90::matmul
