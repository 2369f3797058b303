// One tile of a 16-bit GEMM on the matrix units, computed by one block.
//
// An operand is read as lines of k values, a k-block of kDepth at a time. A loader has
//   KBlock, kAcross              the k-block's Tile: [line][l], or [l][line] if kAcross
//   Start(tile), Finish(tile)    as in TileCopy; each Start takes the next kDepth values
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/lib/mma/tile.cuh"
#include "kernels/lib/simt/gemm.cuh"

namespace kernelserve::mma {

inline constexpr int kDepth = 32;
inline constexpr int kWaveColumns = 64;
// These keep counts of k, of tiles and of a launch's threads in 32 bits.
inline constexpr int64_t kMaxDepth = int64_t{1} << 30;
inline constexpr int64_t kMaxTiles = int64_t{1} << 22;

template <int kRowsIn, int kColumnsIn, int kWaveRowsIn>
struct GemmShape {
  static constexpr int kRows = kRowsIn;
  static constexpr int kColumns = kColumnsIn;
  static constexpr int kWaveRows = kWaveRowsIn;
  static constexpr int kWavesAcross = kColumns / kWaveColumns;
  static constexpr int kWaves = kRows / kWaveRows * kWavesAcross;
};

using LargeShape = GemmShape<128, 256, 64>;
// Two fit on a multiprocessor, so one's epilogue hides behind the other. For a short k.
using MediumShape = GemmShape<128, 128, 64>;
// It wastes less on few rows, and spreads small problems.
using SmallShape = GemmShape<64, 128, 32>;

// An operand in memory. Its start and `pitch` are multiples of kChunk, and a chunk that begins
// inside the matrix is read whole.
template <typename Isa, int kLines, int kThreads, bool kAcrossIn = false>
class MatrixLoader {
 public:
  static constexpr bool kAcross = kAcrossIn;
  using KBlock = std::conditional_t<kAcross, Tile<kDepth, kLines>, Tile<kLines, kDepth>>;

  __device__ __forceinline__ MatrixLoader(const void* data, int64_t first, int64_t pitch,
                                          int64_t lines, int64_t k)
      : next_(static_cast<const uint16_t*>(data) + first + Copy::Row(0) * pitch + Copy::Column()),
        pitch_(pitch),
        lines_(static_cast<int>(lines < kLines ? lines : kLines)),
        depth_left_(static_cast<int>(k)) {}

  __device__ __forceinline__ void Start(KBlock& k_block) {
    const int rows = kAcross ? depth_left_ : lines_;
    const bool in_row = Copy::Column() < (kAcross ? lines_ : depth_left_);
    copy_.Start(k_block, [&](int i) {
      return Source{next_ + i * Copy::kStep * pitch_, in_row && Copy::Row(i) < rows};
    });
    next_ += kAcross ? kDepth * pitch_ : kDepth;
    depth_left_ -= kDepth;
  }

  __device__ __forceinline__ void Finish(KBlock& k_block) const { copy_.Finish(k_block); }

 private:
  using Copy = TileCopy<Isa, KBlock, kThreads>;

  const uint16_t* next_;
  int64_t pitch_;
  int lines_;
  int depth_left_;
  Copy copy_;
};

// Every thread of a block of kThreads makes one, and calls Multiply and then RunEpilogue or Write.
template <typename IsaIn, typename T, typename ShapeIn>
class BlockGemm {
 public:
  using Isa = IsaIn;
  using Element = T;
  using Shape = ShapeIn;
  static constexpr int kThreads = Shape::kWaves * Isa::kLanes;
  static constexpr int kBlocksDown = Shape::kWaveRows / kBlock;
  static constexpr int kBlocksAcross = kWaveColumns / kBlock;

  using LoaderA = MatrixLoader<Isa, Shape::kRows, kThreads>;
  template <bool kAcross = false>
  using LoaderB = MatrixLoader<Isa, Shape::kColumns, kThreads, kAcross>;

  union Storage {
    struct {
      Tile<Shape::kRows, kDepth> a;
      Tile<Shape::kColumns, kDepth> b;
    } stages[Isa::kStages];
    // One row of blocks for each wave. The padding spreads its stores over the banks.
    gpu::Quad accum[Shape::kWaves][kBlock][kWaveColumns / 4 + 2];
    Tile<kBlock, kWaveColumns> rounded[Shape::kWaves];
  };
  static_assert(sizeof(Storage) < Isa::kSharedBytes);

  __device__ __forceinline__ explicit BlockGemm(Storage& storage) : storage_(storage) {}

  // Where this wave's accumulators start in the tile.
  __device__ __forceinline__ static int WaveRow() {
    return Wave() / Shape::kWavesAcross * Shape::kWaveRows;
  }
  __device__ __forceinline__ static int WaveColumn() {
    return Wave() % Shape::kWavesAcross * kWaveColumns;
  }
  // The first of the four columns that RunEpilogue gives this thread, in every row.
  __device__ __forceinline__ static int EpilogueColumn() {
    return WaveColumn() + threadIdx.x % kRowQuads * 4;
  }

  // While a k-block is multiplied, kStages - 1 more are on their way to shared memory, and each
  // step's operands are read from there during the step before, across the barrier too.
  template <typename A, typename B>
  __device__ __forceinline__ void Multiply(A a, B b, int64_t k) {
    static_assert(!A::kAcross, "only B can be read across its lines");
    constexpr int kAhead = Isa::kStages - 1;
    const int k_blocks = CeilDiv(static_cast<int>(k), kDepth);
    const auto start = [&](int k_block) {
      if (k_block < k_blocks) {
        a.Start(StageA<A>(k_block));
        b.Start(StageB<B>(k_block));
      }
      Isa::Commit();
    };
    const auto finish = [&](int k_block) {
      if (k_block >= k_blocks) return;
      a.Finish(StageA<A>(k_block));
      b.Finish(StageB<B>(k_block));
    };
#pragma unroll
    for (int k_block = 0; k_block < kAhead; ++k_block) {
      start(k_block);
      finish(k_block);
    }
    Isa::template Wait<kAhead - 1>();
    __syncthreads();
    Step even = LoadStep<A, B>(0, 0);
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
      const Step odd = LoadStep<A, B>(k_block, kBlock);
      start(k_block + kAhead);
      Accumulate(even);
      finish(k_block + kAhead);
      Isa::template Wait<kAhead - 1>();
      __syncthreads();
      even = LoadStep<A, B>(k_block + 1, 0);  // Never used after the last k-block.
      Accumulate(odd);
    }
  }

  // Calls epilogue(row, Quad) for the accumulators at EpilogueColumn(), in every row.
  // Going through shared memory gives whole rows to neighbouring threads, and one copy of the
  // epilogue's code. It ends with a barrier.
  template <int kUnroll = 1, typename Epilogue>
  __device__ __forceinline__ void RunEpilogue(const Epilogue& epilogue) const {
    constexpr int kRowsAtOnce = Isa::kLanes / kRowQuads;
    const auto& rows = storage_.accum[Wave()];
    __syncthreads();
#pragma unroll 1
    for (int down = 0; down < kBlocksDown; ++down) {
      Isa::SyncWave();
#pragma unroll
      for (int i = 0; i < kBlocksDown; ++i) {
        if (i == down) Store(accum[i]);  // Constant indices keep the accumulators in registers.
      }
      Isa::SyncWave();
#pragma unroll kUnroll
      for (int first = 0; first < kBlock; first += kRowsAtOnce) {
        const int row = first + threadIdx.x % Isa::kLanes / kRowQuads;
        epilogue(WaveRow() + down * kBlock + row, rows[row][threadIdx.x % kRowQuads]);
      }
    }
    __syncthreads();
  }

  // Calls update(value, column) on each of this lane's accumulators.
  template <typename Update>
  __device__ __forceinline__ void ForEachAccumulator(const Update& update) {
#pragma unroll
    for (int j = 0; j < 4 * kBlocksAcross; ++j) {
#pragma unroll
      for (int n = 0; n < kBlocksDown * Isa::kRows; ++n) {
        update(accum[n / Isa::kRows][j / 4].values[n % Isa::kRows][j % 4],
               WaveColumn() + j / 4 * kBlock + Isa::Column(j % 4));
      }
    }
  }

  // Rounds the accumulators to T and writes them to a matrix of `rows` and `columns`, in a tenth of
  // the instructions that RunEpilogue takes. Its start, `pitch` and `columns` are multiples of
  // kChunk. Only every kEvery-th row of blocks goes there, without gaps. It ends with a barrier.
  template <int kEvery = 1>
  __device__ __forceinline__ void Write(T* out, int64_t pitch, int64_t rows,
                                        int64_t columns) const {
    constexpr int kRowsAtOnce = Isa::kLanes / kRowChunks;
    auto& staged = storage_.rounded[Wave()];
    const unsigned own_row = threadIdx.x % Isa::kLanes / kRowChunks;
    const unsigned chunk = threadIdx.x % kRowChunks;
    const int row = WaveRow() / kEvery + own_row;
    const int column = WaveColumn() + chunk * kChunk;
    const int left =
        column < columns ? static_cast<int>(min(rows, int64_t{Shape::kRows})) - row : 0;
    out += row * pitch + column;
    __syncthreads();
#pragma unroll
    for (int down = 0; down < kBlocksDown / kEvery; ++down) {
      Isa::SyncWave();
#pragma unroll
      for (int j = 0; j < kBlocksAcross; ++j) {
        StoreBlock<Isa>(accum[down * kEvery][j].template Rounded<T>(), staged, 0, j * kBlock);
      }
      Isa::SyncWave();
#pragma unroll
      for (int i = 0; i < kBlock; i += kRowsAtOnce, out += kRowsAtOnce * pitch) {
        const uint4 values = *staged.At(own_row + i, chunk);
        if (down * kBlock + i < left) *reinterpret_cast<uint4*>(out) = values;
      }
    }
    __syncthreads();
  }

  typename Isa::Accumulator accum[kBlocksDown][kBlocksAcross] = {};

 private:
  static constexpr unsigned kRowQuads = kWaveColumns / 4;
  static constexpr unsigned kRowChunks = kWaveColumns / kChunk;

  // This wave's operands for 16 values of k.
  struct Step {
    typename Isa::Fragment a[kBlocksDown];
    typename Isa::Fragment b[kBlocksAcross];
  };

  __device__ __forceinline__ static unsigned Wave() { return threadIdx.x / Isa::kLanes; }

  template <typename Loader>
  __device__ __forceinline__ typename Loader::KBlock& StageA(unsigned k_block) const {
    return storage_.stages[k_block % Isa::kStages].a;
  }
  template <typename Loader>
  __device__ __forceinline__ typename Loader::KBlock& StageB(unsigned k_block) const {
    return reinterpret_cast<typename Loader::KBlock&>(storage_.stages[k_block % Isa::kStages].b);
  }

  template <typename A, typename B>
  __device__ __forceinline__ Step LoadStep(int k_block, int l) const {
    Step step;
#pragma unroll
    for (int i = 0; i < kBlocksDown; ++i) {
      step.a[i] =
          Isa::template Load<Side::kA, false>(StageA<A>(k_block), WaveRow() + i * kBlock, l);
    }
#pragma unroll
    for (int j = 0; j < kBlocksAcross; ++j) {
      step.b[j] = Isa::template Load<Side::kB, B::kAcross>(StageB<B>(k_block),
                                                           WaveColumn() + j * kBlock, l);
    }
    return step;
  }

  __device__ __forceinline__ void Accumulate(const Step& step) {
#pragma unroll
    for (int i = 0; i < kBlocksDown; ++i) {
#pragma unroll
      for (int j = 0; j < kBlocksAcross; ++j) {
        Isa::template Multiply<T>(accum[i][j], step.a[i], step.b[j]);
      }
    }
  }

  __device__ __forceinline__ void Store(
      const typename Isa::Accumulator (&blocks)[kBlocksAcross]) const {
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      auto* row = reinterpret_cast<float2*>(storage_.accum[Wave()][Isa::Row(r)]);
#pragma unroll
      for (int j = 0; j < kBlocksAcross; ++j) {
        const float (&values)[4] = blocks[j].values[r];
        row[(j * kBlock + Isa::Column(0)) / 2] = float2{values[0], values[1]};
        row[(j * kBlock + Isa::Column(2)) / 2] = float2{values[2], values[3]};
      }
    }
  }

  Storage& storage_;
};

struct TilePlace {
  int down;
  int across;
};

// Goes down bands of a few rows of tiles, so that blocks that run together share their operands.
__device__ inline TilePlace PlaceInBands(int tile, int tiles_down, int tiles_across) {
  constexpr int kBand = 16;
  const int top = tile / (kBand * tiles_across) * kBand;
  const int height = min(kBand, tiles_down - top);
  const int within = tile - top * tiles_across;
  return {top + within % height, within / height};
}

}  // namespace kernelserve::mma
