// Sums and maxima of aligned lines that are not dense. A block takes a strip of neighbouring packs
// down its piece of the rows. A team of threads shares each pack's rows, and combines its results
// in shared memory, so that even a full device leaves few partials.
#pragma once

#include "kernels/ops/reduction/typed.cuh"

namespace kernelserve::reduction {

// Leaves a strip at least eight packs wide, which is a cache line of 16-bit values.
inline constexpr int kMaxStripTeam = kMaxTeam / 8;

// Of `rows` packs that lie `step` apart, from element `at` on.
template <typename T>
__device__ Pack GatherPacks(const Job& job, const Cut& cut, int64_t at, int64_t step,
                            int64_t rows) {
  Pack total;
#pragma unroll
  for (float& value : total.values) value = Neutral(job.statistic);
#pragma unroll 1
  for (; rows > 0; rows -= kHeld, at += kHeld * step) {
    Pack packs[kHeld];
    LoadHeld(static_cast<const T*>(job.x.data) + at, step,
             rows < kHeld ? static_cast<int>(rows) : kHeld, cut.last_use, packs);
    if (job.statistic == Statistic::kMax) {
#pragma unroll
      for (int i = 0; i < kHeld * kPack; ++i) {
        float& max = total.values[i % kPack];
        if (i / kPack < rows) max = FastLarger(max, packs[i / kPack].values[i % kPack]);
      }
    } else {
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        float sum = packs[0].values[j];
#pragma unroll
        for (int i = 1; i < kHeld; ++i) sum += packs[i].values[j];
        total.values[j] += sum;
      }
    }
  }
  return total;
}

// For a block of kMaxTeam threads.
template <typename T>
__device__ void GatherStrip(const Job& job, const Cut& cut) {
  __shared__ Pack totals[kMaxTeam];
  const int thread = static_cast<int>(threadIdx.x);
  const int packs = kMaxTeam / cut.team;
  const unsigned strips = gridDim.x / static_cast<unsigned>(cut.pieces);
  const int64_t piece = blockIdx.x / strips;
  const int64_t first_line = int64_t{blockIdx.x % strips} * packs * kPack;

  const auto [outer, length, inner] = job.view;
  const int64_t line = first_line + thread % packs * kPack;
  const int64_t row = piece * cut.team + thread / packs;
  const int64_t step = cut.pieces * cut.team;
  totals[thread] = GatherPacks<T>(job, cut, PivotIndex(job, line) + row * inner, step * inner,
                                  line < job.lines() ? CeilDiv(length - row, step) : 0);
  __syncthreads();

  for (int i = thread; i < packs * kPack && first_line + i < job.lines(); i += kMaxTeam) {
    Partial total = {Neutral(job.statistic), 0, 0};
#pragma unroll 8
    for (int member = 0; member < cut.team; ++member) {
      const float value = totals[member * packs + i / kPack].values[i % kPack];
      total.center =
          TakesMax(job.statistic) ? FastLarger(total.center, value) : total.center + value;
    }
    if (cut.whole) {
      StoreReduced(job, first_line + i, total.center);
    } else {
      cut.partials[(first_line + i) * cut.pieces + piece] = total;
    }
  }
}

}  // namespace kernelserve::reduction
