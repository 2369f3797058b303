// One tile of a GEMM in true f32, computed by one block on any GPU. The operands come
// from loaders and the accumulators go to an epilogue, so an operator can fuse work into either
// end.
//
// An operand is read as lines of k values: the rows of a, or the columns of b.
// A loader (see tile_loaders.cuh) has
//   bool along_depth              whether a fetch runs along k, or across lines
//   Fetch(int line, int64_t l)    starts reading four values, from value l of the tile's line
//   Quad Decode(fetched)          those values, with zeros past the last line and past k
// The two steps are apart so that the loads are in flight while the block multiplies.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/core/arith.h"

namespace kernelserve::gpu {

using Quad = Vector<float, 4>;

// Each thread computes kQuads x kQuads squares of 4 x 4 outputs, spread evenly over the tile.
template <int kRowsIn, int kColumnsIn, int kDepthIn, int kQuadsIn>
struct TileShape {
  static constexpr int kRows = kRowsIn;
  static constexpr int kColumns = kColumnsIn;
  static constexpr int kDepth = kDepthIn;
  static constexpr int kQuads = kQuadsIn;
  static constexpr int kRowSpan = kRows / kQuads;
  static constexpr int kColumnSpan = kColumns / kQuads;
  static constexpr int kThreads = kRowSpan * kColumnSpan / 16;
  // For __launch_bounds__: 512 threads leave each 128 registers.
  static constexpr int kBlocksPerProcessor = 512 / kThreads;
};

using LargeTile = TileShape<128, 128, 16, 2>;
// About half as fast when full, but it wastes less on few rows and spreads small problems.
using SmallTile = TileShape<32, 64, 32, 1>;

// A kernel declares one as __shared__.
template <typename Tile>
union TileStorage {
  // The spare quad in each row spreads transposing stores over the banks.
  struct {
    Quad a[2][Tile::kDepth][Tile::kRows / 4 + 1];
    Quad b[2][Tile::kDepth][Tile::kColumns / 4 + 1];
  } operands;
  Quad accum[Tile::kRowSpan][Tile::kColumns / 4 + 1];
};

namespace tile_detail {

// A thread's share of a [kDepth,kLines] k-block of one operand, on its way to shared memory.
template <typename Tile, int kLines, typename Loader>
class KBlock {
 public:
  __device__ void Fetch(const Loader& loader, int64_t first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Place place = PlaceOf(loader.along_depth, i);
      fetched_[i] = loader.Fetch(place.line, first + place.depth);
    }
  }

  __device__ void Store(const Loader& loader, Quad (&k_block)[Tile::kDepth][kLines / 4 + 1]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Place place = PlaceOf(loader.along_depth, i);
      const Quad quad = loader.Decode(fetched_[i]);
      if (loader.along_depth) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          reinterpret_cast<float*>(k_block[place.depth + j])[place.line] = quad.values[j];
        }
      } else {
        k_block[place.depth][place.line / 4] = quad;
      }
    }
  }

 private:
  static constexpr int kCount = kLines * Tile::kDepth / 4 / Tile::kThreads;
  static constexpr int kDepthStep = Tile::kDepth / kCount;
  static_assert(Tile::kThreads % (2 * kLines) == 0, "a thread must keep to one line");

  struct Place {
    int line;
    int depth;
  };

  // Along k, neighbouring threads read 8 consecutive values: a whole memory sector of f32.
  __device__ static Place PlaceOf(bool along_depth, int i) {
    const unsigned thread = threadIdx.x;
    const int line = along_depth ? thread / 2 % kLines : thread % (kLines / 4) * 4;
    const int depth =
        along_depth ? thread / (2 * kLines) * 8 + thread % 2 * 4 : thread / (kLines / 4);
    return {line, depth + i * kDepthStep};
  }

  decltype(std::declval<Loader>().Fetch(0, 0)) fetched_[kCount];
};

// A thread's share of the tile's accumulators.
template <typename Tile>
class Accumulators {
 public:
  __device__ void Accumulate(const TileStorage<Tile>& storage, int stage) {
#pragma unroll
    for (int l = 0; l < Tile::kDepth; ++l) {
      Quad a[kQuads];
      Quad b[kQuads];
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        a[q] = storage.operands.a[stage][l][Down() + q * Tile::kRowSpan / 4];
        b[q] = storage.operands.b[stage][l][Across() + q * Tile::kColumnSpan / 4];
      }
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) {
#pragma unroll
        for (int j = 0; j < 4 * kQuads; ++j) {
          float& sum = accum_[i][j / 4].values[j % 4];
          sum = fmaf(a[i / 4].values[i % 4], b[j / 4].values[j % 4], sum);
        }
      }
    }
  }

  // Writes rows [span * kRowSpan, (span + 1) * kRowSpan) of the tile.
  __device__ void Store(TileStorage<Tile>& storage, int span) const {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) {
      if (i / 4 != span) continue;  // Constant indices keep the accumulators in registers.
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        storage.accum[4 * Down() + i % 4][Across() + q * Tile::kColumnSpan / 4] = accum_[i][q];
      }
    }
  }

 private:
  static constexpr int kQuads = Tile::kQuads;
  static constexpr unsigned kThreadsDown = Tile::kRowSpan / 4;

  // Neighbouring threads form a rectangle 8 wide, so that they share most of what they read.
  __device__ static int Down() { return threadIdx.x / 8 % kThreadsDown; }
  __device__ static int Across() { return threadIdx.x / (8 * kThreadsDown) * 8 + threadIdx.x % 8; }

  Quad accum_[4 * kQuads][kQuads] = {};
};

}  // namespace tile_detail

// Sums over k in order, then calls epilogue(row, column, Quad) for each run of four columns,
// counted within the tile. The epilogue skips what lies outside its problem. Every thread of a
// block of Tile::kThreads must call, and may call again at once.
template <typename Tile, typename LoaderA, typename LoaderB, typename Epilogue>
__device__ void MultiplyTile(TileStorage<Tile>& storage, const LoaderA& a, const LoaderB& b,
                             int64_t k, const Epilogue& epilogue) {
  tile_detail::KBlock<Tile, Tile::kRows, LoaderA> next_a;
  tile_detail::KBlock<Tile, Tile::kColumns, LoaderB> next_b;
  tile_detail::Accumulators<Tile> accum;
  // Each turn fetches the k-block at `first` while it multiplies the one before.
  int stage = 0;
  for (int64_t first = 0; first < k + Tile::kDepth; first += Tile::kDepth, stage ^= 1) {
    if (first < k) {
      next_a.Fetch(a, first);
      next_b.Fetch(b, first);
    }
    if (first > 0) accum.Accumulate(storage, stage ^ 1);
    if (first < k) {
      next_a.Store(a, storage.operands.a[stage]);
      next_b.Store(b, storage.operands.b[stage]);
    }
    __syncthreads();
  }
  // Going through shared memory gives whole rows to neighbouring threads, and one copy of the
  // epilogue's code instead of one for each accumulator.
  constexpr int kRowQuads = Tile::kColumns / 4;
#pragma unroll 1
  for (int span = 0; span < Tile::kQuads; ++span) {
    accum.Store(storage, span);
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < Tile::kRowSpan * kRowQuads; i += Tile::kThreads) {
      const int row = i / kRowQuads;
      epilogue(span * Tile::kRowSpan + row, i % kRowQuads * 4, storage.accum[row][i % kRowQuads]);
    }
    __syncthreads();
  }
}

}  // namespace kernelserve::gpu
