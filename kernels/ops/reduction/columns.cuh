// Gathers lines that are not dense. A thread walks down eight neighbouring ones, so that its loads
// are still packs. The pieces of a line interleave, which keeps neighbouring threads on
// neighbouring memory however few the lines are.
#pragma once

#include "kernels/ops/reduction/team.cuh"

namespace kernelserve::reduction {

// The statistic of the first `rows` values.
template <Statistic kStatistic>
__device__ Partial Summarize(const float (&values)[kHeld], int rows) {
  Partial partial = {Neutral(kStatistic), 0, static_cast<float>(rows)};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (i >= rows) continue;
    partial.center =
        TakesMax(kStatistic) ? Larger(partial.center, values[i]) : partial.center + values[i];
  }
  if (kStatistic == Statistic::kMoments) partial.center /= partial.count;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (i >= rows) continue;
    const float gap = values[i] - ExpShift(partial.center);
    if (kStatistic == Statistic::kMoments) partial.spread += gap * gap;
    if (kStatistic == Statistic::kSoftmax) partial.spread += expf(gap);
  }
  return partial;
}

template <Statistic kStatistic>
__device__ void AddRows(const Pack (&packs)[kHeld], int rows, float count,
                        Partial (&totals)[kPack]) {
#pragma unroll
  for (int column = 0; column < kPack; ++column) {
    float values[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) values[i] = packs[i].values[column];
    // One count for all columns lets them share what follows from it.
    totals[column].count = count;
    totals[column] = Combine(kStatistic, totals[column], Summarize<kStatistic>(values, rows));
  }
}

__device__ inline void GatherColumns(const Job& job, const Cut& cut) {
  const int64_t length = job.view.length;
  const int64_t inner = job.view.inner;
  const int64_t bands = CeilDiv(inner, kPack);
  const int64_t column = gpu::GlobalThread() % bands * kPack;
  const int64_t piece = gpu::GlobalThread() / bands % cut.pieces;
  const int64_t slab = gpu::GlobalThread() / bands / cut.pieces;
  if (slab >= job.view.outer) return;
  const int columns = gpu::PackCount(inner - column);

  const bool pivoted = job.statistic == Statistic::kMoments && length > 0;
  const Pack pivots =
      LoadPack(job.x, PivotIndex(job, slab * inner + column), pivoted ? columns : 0);
  Partial totals[kPack] = {};
  int64_t count = 0;
  for (int64_t row = piece; row < length; row += kHeld * cut.pieces) {
    gpu::PackBits bits[kHeld];
    Pack packs[kHeld];
    int rows = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int64_t its = row + i * cut.pieces;
      rows += its < length ? 1 : 0;
      bits[i] = gpu::FetchPack(job.x.data, job.x.dtype, (slab * length + its) * inner + column,
                               its < length ? columns : 0);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) packs[i] = gpu::DecodePack(bits[i], job.x.dtype);
    const auto before = static_cast<float>(count);
    count += rows;
    if (job.statistic == Statistic::kSum) {
      AddRows<Statistic::kSum>(packs, rows, before, totals);
    } else if (job.statistic == Statistic::kMax) {
      AddRows<Statistic::kMax>(packs, rows, before, totals);
    } else if (job.statistic == Statistic::kMoments) {
#pragma unroll
      for (int i = 0; i < kHeld * kPack; ++i)
        packs[i / kPack].values[i % kPack] -= pivots.values[i % kPack];
      AddRows<Statistic::kMoments>(packs, rows, before, totals);
    } else {
      AddRows<Statistic::kSoftmax>(packs, rows, before, totals);
    }
  }

  // Shifting the totals down gives one copy of the code below, and keeps them in registers.
#pragma unroll 1
  for (int i = 0; i < columns; ++i) {
    const int64_t line = slab * inner + column + i;
    if (cut.whole) {
      PublishMerged(job, line, totals[0]);
    } else {
      cut.partials[line * cut.pieces + piece] = totals[0];
    }
#pragma unroll
    for (int j = 1; j < kPack; ++j) totals[j - 1] = totals[j];
  }
}

}  // namespace kernelserve::reduction
