// The Hopper GEMM on the FP8 tensor cores, with a scale for each 128 values of k.
//
// Its scheduler, producers and stages are those of sm90/gemm/kernel.cuh, where a k-block is now 128
// bytes. Only the consumers differ. Each sums one k-block on the tensor cores, waits, and promotes
// that partial sum: it adds it, times the block's scales, to accumulators in f32. Meanwhile the
// other consumer has the tensor cores.
//
// The MMAs' rows are always those of x, whichever operand the loader calls A. A thread then needs
// only two scales for each MMA.
#pragma once

#include <cstdint>
#include <variant>

#include "kernels/lib/quantized/sm90/quantizer.cuh"
#include "kernels/lib/sm90/gemm/loader.cuh"
#include "kernels/lib/sm90/wgmma_e4m3.cuh"

namespace kernelserve::sm90::gemm::fp8 {

// A consumer's part of a tile is one or two units. Each is 64 rows of x by kWidth of the weights.
enum class Units : uint8_t {
  kOne,    // x is operand A.
  kTall,   // x is operand B. The second unit is 128 rows of x further on, if the tile has them.
  kGated,  // x is operand B, of up to 128 rows. The second unit has the next matrix's weights.
};

template <Units kKind, int kMmaWidth = kFp8Block>
struct TileShape {
  static constexpr int kWidth = kMmaWidth;
  static constexpr bool kSwapped = kKind != Units::kOne;
  static constexpr int kUnits = kSwapped ? 2 : 1;
  // From the first unit to the second.
  static constexpr int kRowStep = kKind == Units::kTall ? kTileRows : 0;
  static constexpr int kMatrixStep = kKind == Units::kGated ? 1 : 0;
  using Sums = float[kUnits][kWidth / 2];

  // The first unit, with the weights' matrix. Its rows count on to the end of the tile.
  __device__ static WarpgroupTile Of(const WorkTile& t, int consumer) {
    const int skipped = consumer * kConsumerRows;
    if (!kSwapped) return {0, t.row + skipped, t.column, t.rows - skipped, t.columns};
    return {t.a_matrix, t.column + skipped, t.row, t.columns - skipped, t.rows};
  }
};

__device__ inline bool IsEmpty(const WarpgroupTile& tile) {
  return tile.rows <= 0 || tile.columns == 0;
}

struct Scales {
  Activations x;
  const float* w;  // [matrices,column_blocks,k_blocks]
  int column_blocks;

  static Scales Of(const Activations& x, const quantized::Weights& w) {
    return {x, static_cast<const float*>(w.scales), static_cast<int>(CeilDiv(w.rows, kFp8Block))};
  }
};

// A thread's scales come straight from global memory, a span ahead. The four lanes that share its
// rows hold one k-block's each.
template <typename Shape>
class ScalePipeline {
 public:
  // Starts to load a tile's first span.
  __device__ __forceinline__ void Start(const Scales& scales, const WarpgroupTile& tile) {
    const int block = LaneIndex() % kSpan;
    const int line = tile.matrix * scales.column_blocks + tile.column / kFp8Block;
    next_x_ = scales.x.Scale(tile.ForThread(0).row, block);
    next_w_ = scales.w + (line * scales.x.k_blocks + block);
    left_ = IsEmpty(tile) ? 0 : scales.x.k_blocks - block;
    Fetch(scales);
  }

  // Moves on to the span that was loaded last, and starts to load the next.
  __device__ __forceinline__ void Advance(const Scales& scales) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kUnits; ++i)
      products_[i] = x_[i % kRows] * w_[i / 2 % kMatrices];
    next_x_ += int64_t{scales.x.rows} * kSpan;
    next_w_ += kSpan;
    left_ -= kSpan;
    Fetch(scales);
  }

  // For each unit, those of the thread's two rows.
  template <int kCount>
  __device__ __forceinline__ void Get(float (&factors)[kCount], int block) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) factors[i] = __shfl_sync(~0U, products_[i], block, kSpan);
  }

 private:
  static constexpr int kRows = Shape::kRowStep > 0 ? 4 : 2;
  static constexpr int kMatrices = 1 + Shape::kMatrixStep;

  __device__ __forceinline__ void Fetch(const Scales& scales) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      LoadIfLeft(x_[i], next_x_ + (i / 2 * Shape::kRowStep + i % 2 * 8) * kSpan);
    }
#pragma unroll
    for (int i = 0; i < kMatrices; ++i) {
      LoadIfLeft(w_[i], next_w_ + i * scales.column_blocks * scales.x.k_blocks);
    }
  }

  // Predicated, since a branch would make the main loop look divergent.
  __device__ void LoadIfLeft(float& value, const float* from) const {
    asm volatile("{ .reg .pred p; setp.gt.s32 p, %2, 0; @p ld.global.nc.f32 %0, [%1]; }"
                 : "+f"(value)
                 : "l"(from), "r"(left_));
  }

  const float* next_x_;
  const float* next_w_;
  int left_;  // k-blocks, from the one that those point to.
  float x_[kRows];
  float w_[kMatrices];
  float products_[2 * Shape::kUnits];
};

// A Store is made from its Target, the shared memory and the consumer's number. It has
//   Start(sums, tile)     may change the zeros that the sums start from
//   Write(sums, tile, x)  stores them. With kBorrowsStage and two units, it may overwrite their
//                         rows of x in the last stage, which start at `x`
//   AwaitStage()          waits until it is done with that stage
template <typename Shape, typename Scheduler, typename Store>
struct Fp8Gemm : Gemm<Scheduler, TmaLoader<kBlockK>, std::monostate, std::monostate, Store> {
  Scales scales;

  __device__ __forceinline__ void Consume(SharedStorage<Scheduler>& shared, int consumer) const {
    SectionClock clock(this->counters);
    Consumer{*this, shared, consumer, clock, Store(this->destination, shared, consumer)}.Run();
  }

 private:
  struct Consumer {
    const Fp8Gemm& gemm;
    SharedStorage<Scheduler>& shared;
    int consumer;
    SectionClock& clock;
    Store store;
    RingCursor<Scheduler::kLookahead> next = {};
    PipelineState state = {};
    ScalePipeline<Shape> pipeline = {};
    int borrowed = -1;  // A stage.

    __device__ __forceinline__ void Run() {
      ClusterWait();
      StartNextScales();
      for (WorkTile work; WarpUniform((work = shared.queue.Pop(next)).k_blocks) > 0;) {
        const WarpgroupTile own = Shape::Of(work, consumer);
        const WarpgroupTile tile = {0, WarpUniform(own.row), WarpUniform(own.column),
                                    WarpUniform(own.rows), WarpUniform(own.columns)};
        if (IsEmpty(tile)) {
          Skip();
          StartNextScales();
        } else {
          typename Shape::Sums sums = {};
          store.Start(sums, tile);
          const uint32_t x = Shape::kRowStep > 0 && tile.rows <= Shape::kRowStep
                                 ? Multiply<1>(sums)
                                 : Multiply<Shape::kUnits>(sums);
          StartNextScales();  // They arrive during the stores.
          store.Write(sums, tile, x);
        }
        // Or ptxas takes the loop for divergent, and keeps no descriptor in uniform registers.
        __syncwarp();
      }
      GiveBack();
      WaitStoresRead();  // Shared memory must outlive the stores that read it.
      clock.Charge(Section::kEpilogue);
    }

    __device__ __forceinline__ void StartNextScales() {
      shared.queue.ring.WaitFull(next);
      pipeline.Start(gemm.scales, Shape::Of(shared.queue.tiles[next.stage], consumer));
    }

    // The main loop. It returns where the last k-block of x lies.
    template <int kUnits>
    __device__ __forceinline__ uint32_t Multiply(typename Shape::Sums& sums) {
      constexpr bool kBorrows = Store::kBorrowsStage && kUnits == 2;
      const StageLayout& layout = gemm.layout;
      const uint32_t stages = SharedAddress(shared.stages);
      const uint32_t x = stages + (Shape::kSwapped ? layout.a_bytes : 0) + consumer * kSubtileBytes;
      // Without the shuffles, the compiler would work these out again for each k-block.
      const KMajor first_x(WarpUniform(x));
      const KMajor first_w(WarpUniform(stages + (Shape::kSwapped ? 0 : layout.a_bytes)));
      const int last = WarpUniform(gemm.scales.x.k_blocks - 1);
      KMajor next_x = first_x.Offset(state.stage * layout.bytes);
      KMajor next_w = first_w.Offset(state.stage * layout.bytes);
      clock.Charge(Section::kEpilogue);
      shared.full_barriers[state.stage].Wait(state.parity);
#pragma unroll 1
      for (int block = 0;; ++block) {
        const int stage = state.stage;
        bool landed = false;
        clock.Charge(Section::kLoad);
        float factors[2 * kUnits];
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
          float partial[Shape::kWidth / 2];
          StartMmas(partial, next_x.Offset(unit * Shape::kRowStep * kRowBytes),
                    next_w.Offset(unit * Shape::kMatrixStep * kTileRows * kRowBytes));
          // All other work is done while MMAs run, as the next ones wait for the promotion.
          if (unit == 0) {
            if (block % kSpan == 0) pipeline.Advance(gemm.scales);
            pipeline.Get(factors, block);
          }
          if (unit + 1 == kUnits) {
            state.Advance(layout);
            next_x = state.stage == 0 ? first_x : next_x.Offset(layout.bytes);
            next_w = state.stage == 0 ? first_w : next_w.Offset(layout.bytes);
            landed = __all_sync(~0U, shared.full_barriers[state.stage].HasEnded(state.parity));
          }
          if (unit == 0 && block == min(last, 1)) GiveBack();
          MmaWait<0>();
          KeepInRegisters(partial);
          if (unit + 1 == kUnits && !(kBorrows && block == last)) Release(stage);
#pragma unroll
          for (int i = 0; i < Shape::kWidth / 2; ++i) {
            sums[unit][i] += partial[i] * factors[2 * unit + i / 2 % 2];
          }
          KeepInRegisters(sums[unit]);
        }
        clock.Charge(Section::kMma);
        if (landed && block < last) continue;
        if (block == last) {
          if (kBorrows) borrowed = stage;
          return x + stage * layout.bytes;
        }
        shared.full_barriers[state.stage].Wait(state.parity);
      }
    }

    __device__ __forceinline__ static void StartMmas(float (&partial)[Shape::kWidth / 2], KMajor x,
                                                     KMajor w) {
      MmaFence();
#pragma unroll
      for (int step = 0; step < kFp8Block / 32; ++step) {
        MmaE4M3(partial, x.KStep(step), w.KStep(step), step > 0);
      }
      MmaCommit();
    }

    // For a tile in which this consumer has no part.
    __device__ __forceinline__ void Skip() {
      GiveBack();
#pragma unroll 1
      for (int block = 0; block < gemm.scales.x.k_blocks; ++block, state.Advance(gemm.layout)) {
        shared.full_barriers[state.stage].Wait(state.parity);
        Release(state.stage);
      }
    }

    __device__ __forceinline__ void Release(int stage) const {
      if (LaneIndex() < gemm.cluster_size) shared.empty_barriers[stage].ArriveAt(LaneIndex());
    }

    __device__ __forceinline__ void GiveBack() {
      if constexpr (Store::kBorrowsStage) {
        if (borrowed < 0) return;
        store.AwaitStage();
        Release(borrowed);
        borrowed = -1;
      }
    }
  };
};

// A stack of E4M3 matrices for TmaLoader, which moves pairs of them as 16-bit values.
inline Result<TmaOperand> MakeOperand(const void* data, int64_t matrices, int64_t rows, int64_t k,
                                      int box_rows, int sharers, bool read_once = false) {
  return TmaOperand::Make(data, {Major::kK, rows, k / 2, matrices}, box_rows, sharers,
                          read_once ? L2Hint::kEvictFirst : L2Hint::kNormal, Fetch::kTwoLines);
}

}  // namespace kernelserve::sm90::gemm::fp8
