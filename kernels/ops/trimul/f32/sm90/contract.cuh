// The product of each channel's projections: a persistent GEMM that splits both operands on their
// way from global memory.
//
// Each warp fetches 16 lines of A and 16 of B in the same pattern, which permutes each 16 values of
// K alike. It keeps A's terms, and stores B's for the whole block. The fetches run ahead of the
// products, into the next tile too.
#pragma once

#include "kernels/ops/trimul/f32/sm90/products.cuh"

namespace kernelserve::trimul::f32::hopper {

// A GemmStep whose lines and output are dense, in numbers that take few registers.
struct Contraction {
  const float* a;
  const float* b;
  float* out;
  int m, n, k;
  uint32_t down, across;  // Tiles of one batch.
  uint32_t tiles;

  struct Place {
    int batch, row, column;
  };

  __device__ Place PlaceOf(uint32_t tile) const {
    return {static_cast<int>(tile / across / down), static_cast<int>(tile / across % down * kSide),
            static_cast<int>(tile % across * kSide)};
  }
};

// A stage is multiplied in two halves. The tensor cores sum one half at a time, and ordinary
// additions, which round, do the rest.
inline constexpr int kStageDepth = 64;
inline constexpr int kHalfSteps = 2;
// One is written while the other warpgroup may still read the one before the present.
inline constexpr int kStages = 3;

struct ContractStorage {
  TermTile<kStageDepth> b[kStages][kTerms];
};

// One operand's lines in all of this block's tiles, a stage at a time.
template <bool kIsA>
class OperandStream {
 public:
  __device__ explicit OperandStream(const Contraction& step) : step_(step) { Locate(); }

  __device__ void Fetch(int half) {
#pragma unroll
    for (int n = 0; n < 2 * kHalfSteps; ++n) {
      const int l = first_ + (half * kHalfSteps + n / 2) * 16 + 2 * ThreadColumn();
      quads_[half][n] = mma::FetchQuad(lines_[n % 2], l, step_.k);
    }
  }

  __device__ Fragments<kHalfSteps> Split(int half) const {
    Fragments<kHalfSteps> fragments;
#pragma unroll
    for (int n = 0; n < 2 * kHalfSteps; ++n) {
      const float* values = quads_[half][n].values;
      fragments.Set(n / 2, n % 2, mma::SplitUnscaled(values[0], values[1]));
      fragments.Set(n / 2, n % 2 + 2, mma::SplitUnscaled(values[2], values[3]));
    }
    return fragments;
  }

  // After the last tile, it fetches that one again.
  __device__ void Advance() {
    first_ += kStageDepth;
    if (first_ < step_.k) return;
    first_ = 0;
    if (tile_ + gridDim.x < step_.tiles) tile_ += gridDim.x;
    Locate();
  }

  __device__ void FetchStage() {
    Fetch(0);
    Fetch(1);
    Advance();
  }

 private:
  // Lines past the end repeat the last.
  __device__ void Locate() {
    const Contraction::Place place = step_.PlaceOf(tile_);
    const int count = kIsA ? step_.m : step_.n;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int line = min((kIsA ? place.row : place.column) + OwnLine(r), count - 1);
      lines_[r] = (kIsA ? step_.a : step_.b) + int64_t{place.batch * count + line} * step_.k;
    }
  }

  const Contraction& step_;
  uint32_t tile_ = blockIdx.x;
  int first_ = 0;
  const float* lines_[2];
  gpu::Quad quads_[2][2 * kHalfSteps];
};

// Stores the fetched stage, and fetches the next.
__device__ inline void PassOn(OperandStream<false>& b, TermTile<kStageDepth> (&stage)[kTerms]) {
  const int lane = sm90::LaneIndex();
  const int row = threadIdx.x / sm90::kWarpSize * 16 + lane % 16;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Fragments<kHalfSteps> fragments = b.Split(half);
#pragma unroll
    for (int n = 0; n < kTerms * kHalfSteps; ++n) {
      const int chunk = 2 * (half * kHalfSteps + n % kHalfSteps) + lane / 16;
      sm90::StoreMatrices(stage[n / kHalfSteps].address() + sm90::SwizzledOffset(row, chunk),
                          fragments.terms[n / kHalfSteps][n % kHalfSteps]);
    }
  }
  sm90::FenceSharedForAsync();  // Before the fetches, for which it would wait.
  b.FetchStage();
}

__device__ inline void StoreTile(const Contraction& step, uint32_t tile, const Sums& sums) {
  const Contraction::Place place = step.PlaceOf(tile);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = place.row + OwnLine(r);
    const int first = place.column + ThreadColumn();
    float* out = step.out + int64_t{place.batch * step.m + row} * step.n + first;
    const int columns = row < step.m ? step.n - first : 0;
#pragma unroll
    for (int i = 2 * r; i < kSide / 2; i += 4) {
      if (step.n % 2 == 0) {
        if (ColumnOf(i) < columns)
          *reinterpret_cast<float2*>(out + ColumnOf(i)) = {sums[i], sums[i + 1]};
      } else {
        if (ColumnOf(i) < columns) out[ColumnOf(i)] = sums[i];
        if (ColumnOf(i) + 1 < columns) out[ColumnOf(i) + 1] = sums[i + 1];
      }
    }
  }
}

__device__ inline void Contract(const Contraction& step, ContractStorage& shared) {
  OperandStream<true> a(step);
  OperandStream<false> b(step);
  b.FetchStage();
  a.FetchStage();
  PassOn(b, shared.b[0]);
  __syncthreads();
  BeginTurns();
  int stage = 0;
#pragma unroll 1
  for (uint32_t tile = blockIdx.x; tile < step.tiles; tile += gridDim.x) {
    Sums totals = {};
#pragma unroll 1
    for (int first = 0; first < step.k; first += kStageDepth) {
      const int next = stage + 1 == kStages ? 0 : stage + 1;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Sums sums;
        Fragments<kHalfSteps> left = a.Split(half);
        IssueProducts(sums, left, shared.b[stage], half * kHalfSteps);
        AwaitProducts(sums);
#pragma unroll
        for (int i = 0; i < kSide / 2; ++i) totals[i] += sums[i];
        if (half == 0) PassOn(b, shared.b[next]);
        a.Fetch(half);
      }
      a.Advance();
      stage = next;
    }
    StoreTile(step, tile, totals);
  }
}

}  // namespace kernelserve::trimul::f32::hopper
