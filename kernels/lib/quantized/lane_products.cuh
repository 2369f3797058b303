// The main loop of a product with few rows, which streams the weights through registers.
#pragma once

#include <cstdint>

#include "kernels/lib/quantized/run.cuh"

namespace kernelserve::quantized {

// A group of lanes shares out k for kColumns rows of the weights, so that each loaded activation is
// used that many times.
inline constexpr int kLanes = 32;
inline constexpr int kColumns = 4;

// Adds the products with run number `run` of each column.
template <int kRows, typename LoadX, typename Run>
__device__ __forceinline__ void AddRuns(const LoadX& load_x, int64_t run,
                                        const Run (&stored)[kColumns],
                                        float (&sums)[kRows][kColumns]) {
#pragma unroll
  for (int part = 0; part < kRunPacks; ++part) {
    gpu::Pack x[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) x[i] = load_x(i, run * kRunLength + part * gpu::kPack);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const gpu::Pack w = stored[j].Decode(part);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float sum = 0;
#pragma unroll
        for (int l = 0; l < gpu::kPack; ++l) sum += x[i].values[l] * w.values[l];
        sums[i][j] += sum * Run::kGain * stored[j].scale();
      }
    }
  }
}

// Adds this lane's share of the product of row i of x with column j to sums[i][j]. load_x(i, l)
// gives that row's pack from value l on. A column is like a StoredRow, and k is whole runs.
template <int kRows, typename LoadX, typename Row>
__device__ __forceinline__ void AddLaneProducts(const LoadX& load_x, const Row (&columns)[kColumns],
                                                int64_t k, float (&sums)[kRows][kColumns]) {
  using Run = typename Row::Run;
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  const int64_t runs = k / kRunLength;
  Run next[kColumns] = {};
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    if (lane < runs) next[j] = columns[j].Fetch(lane);
  }
#pragma unroll 1
  for (int64_t run = lane; run < runs; run += kLanes) {
    // The next runs are in flight while these are multiplied.
    Run stored[kColumns];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      stored[j] = next[j];
      if (run + kLanes < runs) next[j] = columns[j].Fetch(run + kLanes);
    }
    AddRuns(load_x, run, stored, sums);
  }
}

}  // namespace kernelserve::quantized
